//! Parquet.

use std::fs::File;
use std::io::{self, Read};
use std::panic::{self, AssertUnwindSafe};

use parquet::basic::Compression;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;
use serde_json::{Map, Value};

use super::{NEGATIVE_NAMES, PROMPT_NAMES, Row, Visit, find};
use crate::error::{Result, failed, invalid, listed, require};

/// How many of each column's values are decoded at once. A value may be an image.
const BATCH_ROWS: usize = 64;

/// The index of a Parquet file is at its end, so a pipe is copied to a file first.
pub fn read_pipe(mut pipe: impl Read, wants: &dyn Fn(&str) -> bool, visit: Visit) -> Result<()> {
    let copy =
        tempfile::tempfile().and_then(|mut file| io::copy(&mut pipe, &mut file).map(|_| file));
    read(
        copy.map_err(|error| failed!("cannot copy it to a temporary file: {error}"))?,
        wants,
        visit,
    )
}

/// Decodes only the prompts and the columns that `wants` accepts.
pub fn read(file: File, wants: &dyn Fn(&str) -> bool, visit: Visit) -> Result<()> {
    let reader = guarded(|| SerializedFileReader::new(file))?;
    let metadata = reader.metadata();
    for chunk in metadata.row_groups().iter().flat_map(|group| group.columns()) {
        use Compression::{GZIP, SNAPPY, UNCOMPRESSED, ZSTD};
        let is_known = matches!(chunk.compression(), UNCOMPRESSED | SNAPPY | GZIP(_) | ZSTD(_));
        require!(is_known, "its compression is not read; save it with Snappy, Zstandard or gzip");
    }
    let schema = metadata.file_metadata().schema();
    let mut fields = guarded(|| Ok(schema.get_fields().to_vec()))?;
    let names = Vec::from_iter(fields.iter().map(|field| field.name().to_owned()));
    let best = |wanted| find(names.iter().map(String::as_str), wanted).map(|index| &*names[index]);
    let prompt_name = best(&PROMPT_NAMES[..])
        .ok_or_else(|| invalid!("it has no `prompt` column, only [{}]", listed(&names)))?;
    let negative_name = best(&NEGATIVE_NAMES[..]);
    let is_text = |name: &str| name == prompt_name || Some(name) == negative_name;
    fields.retain(|field| is_text(field.name()) || wants(field.name()));

    let mut rows = guarded(|| {
        let projection = Type::group_type_builder(schema.name()).with_fields(fields).build()?;
        Ok(reader.get_row_iter(Some(projection))?.with_batch_size(BATCH_ROWS))
    })?;
    let to_json = |(name, field): (&String, &Field)| {
        let value = match field {
            // Some writers do not mark their strings as such. Other bytes become Base64.
            Field::Bytes(bytes) if is_text(name) => bytes.as_utf8()?.into(),
            _ => field.to_json_value(),
        };
        Ok((name.clone(), value))
    };
    for number in 1_usize.. {
        let columns = guarded(|| {
            let row = rows.next().map(|row| row?.get_column_iter().map(to_json).collect());
            row.transpose()
        })?;
        let Some::<Map<String, Value>>(columns) = columns else { break };
        let has_prompt = columns.get(prompt_name).is_some_and(Value::is_string);
        require!(has_prompt, "row {number}: its `{prompt_name}` is not a string");
        visit(Row::from_json(format!("row {number}"), columns.into())?)?;
    }
    Ok(())
}

/// The library panics on some damaged files. That is the file's fault, so the panic is not printed.
fn guarded<T>(read: impl FnOnce() -> parquet::errors::Result<T>) -> Result<T> {
    let hook = panic::take_hook();
    panic::set_hook(Box::new(|_| {}));
    let result = panic::catch_unwind(AssertUnwindSafe(read));
    panic::set_hook(hook);
    let cause = match result {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(error)) => error.to_string(),
        Err(panic) => {
            panic.downcast_ref().cloned().unwrap_or("its data is inconsistent".to_owned())
        }
    };
    let cause = cause.trim_start_matches("Parquet error: ");
    Err(invalid!("not a readable Parquet file: {cause:.200}"))
}
