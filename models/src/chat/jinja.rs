//! Jinja as transformers sets it up, where MiniJinja has other defaults.

use jiff::{
    civil::DateTime,
    fmt::strtime::{BrokenDownTime, Config, PosixCustom},
};
use minijinja::{Environment, Error, ErrorKind, Value, filters, value::ValueKind};

use super::python;

/// A bound on the instructions of one rendering, so that no template can run for ever.
const FUEL: u64 = 1_000_000;

pub(super) fn invalid(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}

/// An environment whose local time is `now`.
pub(super) fn environment(now: DateTime) -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(FUEL));
    environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
    environment.add_global("strftime_now", clock(now));

    environment.set_unknown_method_callback(python::call_method);
    environment.add_filter("tojson", python::to_json);
    environment.add_filter("length", length);
    environment.add_filter("count", length);
    environment.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    environment.add_test("sequence", |value: &Value| length(value).is_ok());
    environment
        .add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment
}

/// The function `strftime_now`, at the local time `now`.
pub(super) fn clock(now: DateTime) -> Value {
    Value::from_function(move |format: &str| {
        // Python's `datetime.now()` has no zone, and counts microseconds.
        let format = Vec::from_iter(
            format.split("%%").map(|part| part.replace("%z", "").replace("%Z", "").replace("%f", "%6f")),
        );
        let config = Config::new().custom(PosixCustom::new()).lenient(true);
        BrokenDownTime::from(now).to_string_with_config(&config, format.join("%%")).map_err(invalid)
    })
}

fn length(value: &Value) -> Result<usize, Error> {
    if value.is_undefined() { Ok(0) } else { filters::length(value) }
}

/// Adds a template, which may mark the assistant's words with `{% generation %}`.
pub(super) fn add_template(
    environment: &mut Environment<'static>,
    name: &'static str,
    source: &str,
) -> Result<(), Error> {
    let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
    // MiniJinja takes no new tags, but `with` renders the same. Its parser tells a tag from text that looks like one.
    loop {
        let Err(error) = environment.add_template_owned(name, source.clone()) else { return Ok(()) };
        let (range, tag) = match (error.range(), error.range().and_then(|range| source.get(range))) {
            (Some(range), Some("generation")) => (range, "with"),
            (Some(range), Some("endgeneration")) => (range, "endwith"),
            _ => return Err(error),
        };
        if !error.detail().is_some_and(|detail| detail.starts_with("unknown statement")) {
            return Err(error);
        }
        source.replace_range(range, tag);
    }
}
