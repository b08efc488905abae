//! Parquet, of which only the columns that we know are read.

use std::{fs::File, panic::AssertUnwindSafe};

use indicatif::ProgressBar;
use parquet::{
    file::reader::{FileReader, SerializedFileReader},
    record::{Field, Row},
    schema::types::Type,
};
use serde_json::Value;

use super::{
    DataSource,
    fields::{Object, RowReader},
    records::{Record, Records},
};
use crate::Result;

/// Each column holds so many values at a time, which may be long texts.
const VALUES_AT_ONCE: usize = 64;

pub(super) fn read(
    source: &DataSource,
    reader: &RowReader,
    file: File,
    bar: &ProgressBar,
    records: &mut Records,
) -> Result {
    let damaged =
        |error| source.unreadable(format_args!("it is damaged, not Parquet, or a Git LFS pointer: {error}"));
    let file = SerializedFileReader::new(file).map_err(damaged)?;
    let about = file.metadata().file_metadata();
    let (schema, bytes) = (about.schema(), bar.length().unwrap_or(0) as f64 / about.num_rows().max(1) as f64);
    let names = Vec::from_iter(schema.get_fields().iter().map(|column| column.name()));
    reader.check_columns(&names).map_err(|why| format!("{} {why}", source.path.display()))?;
    let columns = schema.get_fields().iter().filter(|column| reader.reads(column.name())).cloned().collect();
    let wanted = Type::group_type_builder(schema.name()).with_fields(columns).build()?;
    let mut rows = file.get_row_iter(Some(wanted)).map_err(damaged)?.with_batch_size(VALUES_AT_ONCE);
    for place in 1.. {
        // The library panics at some kinds of damage.
        let next = std::panic::catch_unwind(AssertUnwindSafe(|| rows.next()));
        let Some(row) = next.map_err(|_| source.refuse(place, "is damaged"))? else { break };
        let (row, mut size) =
            (row.map_err(|error| source.refuse(place, format_args!("cannot be read: {error}")))?, 0);
        let row = object(&row, &mut size)
            .ok_or_else(|| source.refuse(place, "has bytes that are not valid text"))?;
        bar.set_position((place as f64 * bytes) as u64);
        if !records.add(place, size, Record::Fields(row))? {
            break;
        }
    }
    Ok(())
}

/// It adds the bytes of its values to `size`.
fn object(row: &Row, size: &mut usize) -> Option<Object> {
    row.get_column_iter().map(|(name, field)| Some((name.clone(), value(field, size)?))).collect()
}

fn value(field: &Field, size: &mut usize) -> Option<Value> {
    let value: Value = match field {
        Field::Null => Value::Null,
        Field::Str(text) => text.as_str().into(),
        Field::Bytes(bytes) => bytes.as_utf8().ok()?.into(),
        Field::Group(row) => object(row, size)?.into(),
        Field::ListInternal(list) => {
            list.elements().iter().map(|item| value(item, size)).collect::<Option<_>>()?
        }
        Field::MapInternal(map) => {
            let entry = |(key, item): &(Field, Field)| {
                Some((value(key, size)?.as_str()?.to_owned(), value(item, size)?))
            };
            map.entries().iter().map(entry).collect::<Option<Object>>()?.into()
        }
        &Field::Int(number) => number.into(),
        &Field::Long(number) => number.into(),
        // Other numbers and bools print as JSON does.
        other => serde_json::from_str(&other.to_string()).unwrap_or_else(|_| other.to_string().into()),
    };
    *size += value.as_str().map_or(size_of::<u32>(), str::len);
    Some(value)
}
