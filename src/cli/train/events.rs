//! A run's metrics as TensorBoard reads them: `Event` messages in a file of TFRecords.

use std::{
    fs::File,
    io::{self, BufReader, Read, Write},
    path::Path,
    time::UNIX_EPOCH,
};

use prost::Message;

use super::log::Record;

/// The first event has this, and nothing else.
pub const FILE_VERSION: &str = "brain.Event:2";
/// A record's length and two checksums.
const FRAME_BYTES: usize = 16;
const MOST_EVENT_BYTES: u64 = 1 << 16;

#[derive(Message)]
struct Event {
    #[prost(double, tag = "1")]
    wall_time: f64,
    #[prost(uint64, tag = "2")]
    step: u64,
    #[prost(string, optional, tag = "3")]
    file_version: Option<String>,
    #[prost(message, optional, tag = "5")]
    summary: Option<Scalars>,
}

#[derive(Message)]
struct Scalars {
    #[prost(message, repeated, tag = "1")]
    value: Vec<Scalar>,
}

#[derive(Message)]
struct Scalar {
    #[prost(string, tag = "1")]
    tag: String,
    #[prost(float, optional, tag = "2")]
    simple_value: Option<f32>,
}

/// The record of a step, under the names that transformers' `Trainer` uses.
pub fn of_step(record: &Record, tokens_per_second: f64) -> Vec<u8> {
    let scalars = [
        ("train/loss", Some(record.loss)),
        ("train/grad_norm", Some(record.grad_norm)),
        ("train/learning_rate", Some(record.lr as f32)),
        ("train/tokens_per_second", Some(tokens_per_second as f32)),
        ("eval/loss", record.validation_loss.map(|loss| loss as f32)),
    ];
    let value = scalars
        .into_iter()
        .filter(|own| own.1.is_some())
        .map(|(tag, simple_value)| Scalar { tag: tag.into(), simple_value });
    stamped(Event {
        step: record.step,
        summary: Some(Scalars { value: value.collect() }),
        ..Event::default()
    })
}

/// Opens a file to add to, with its whole records up to `step`.
pub fn reopen(path: &Path, step: u64) -> io::Result<File> {
    let mut file = File::options().read(true).append(true).create(true).open(path)?;
    let (mut reader, mut kept) = (BufReader::new(&file), 0);
    while let Some((_, bytes)) = next(&mut reader).filter(|(event, _)| event.step <= step) {
        kept += bytes as u64;
    }
    file.set_len(kept)?;
    if kept == 0 {
        file.write_all(&stamped(Event { file_version: Some(FILE_VERSION.into()), ..Event::default() }))?;
    }
    Ok(file)
}

/// The next event and the size of its record, unless that is damaged.
fn next(reader: &mut impl Read) -> Option<(Event, usize)> {
    let mut length = [0; size_of::<u64>()];
    reader.read_exact(&mut length).ok()?;
    let mut rest =
        vec![0; u64::from_le_bytes(length).min(MOST_EVENT_BYTES) as usize + FRAME_BYTES - length.len()];
    reader.read_exact(&mut rest).ok()?;
    let data = &rest[size_of::<u32>()..rest.len() - size_of::<u32>()];
    Some((Event::decode(data).ok()?, data.len() + FRAME_BYTES))
        .filter(|_| framed(data) == [&length[..], &rest].concat())
}

fn stamped(event: Event) -> Vec<u8> {
    framed(
        &Event { wall_time: UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64(), ..event }.encode_to_vec(),
    )
}

fn framed(data: &[u8]) -> Vec<u8> {
    let checksum = |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), data, &checksum(data)].concat()
}
