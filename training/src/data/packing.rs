//! Filling each row with several documents, none of which is cut for that.

use std::{cmp::Reverse, collections::BTreeSet, path::Path};

use super::{Dataset, Order, Row, Summary, Writer, row::BEGINS};
use crate::Result;

/// Documents are packed with their neighbours, about so many rows' worth at a time.
const ROWS_AT_ONCE: usize = 512;

/// The rows of `data`, joined to ones of up to `length` tokens and one more.
pub(super) fn packed(data: &Dataset, spool: &Path, length: usize) -> Result<Dataset> {
    let (mut writer, mut waiting, mut tokens) = (Writer::new(spool, length)?, Vec::new(), 0);
    for position in 0..data.summary.rows {
        let row = data.row(Order::File, position)?;
        tokens += row.len();
        waiting.push(row);
        if tokens >= ROWS_AT_ONCE * length || position + 1 == data.summary.rows {
            for row in best_fit(std::mem::take(&mut waiting), length + 1) {
                writer.push(&row).and_then(|()| writer.end_document())?;
            }
            tokens = 0;
        }
    }
    let new = writer.finish()?;
    let Summary { rows, longest, fingerprint, .. } = new.summary;
    Ok(Dataset { summary: Summary { rows, longest, fingerprint, ..data.summary.clone() }, ..new })
}

/// Best fit decreasing: the longest document comes first, and goes to the fullest row that has room for it.
fn best_fit(mut documents: Vec<Row>, capacity: usize) -> Vec<Row> {
    documents.sort_by_key(|document| Reverse(document.len()));
    let (mut rows, mut rooms) = (Vec::<Row>::new(), BTreeSet::<(usize, usize)>::new());
    for mut document in documents {
        let place = rooms.range((document.len(), 0)..).next().copied();
        let (room, at) = place.unwrap_or((capacity, rows.len()));
        rooms.remove(&(room, at));
        rooms.insert((room - document.len(), at));
        if let Some(row) = rows.get_mut(at) {
            document[0] |= BEGINS;
            row.extend(document);
        } else {
            rows.push(document);
        }
    }
    rows
}
