//! Typed reading of a checkpoint's JSON files, with errors that name the file and the field.

use std::{fmt::Display, fs, io::ErrorKind, path::Path};

use serde_json::{Map, Value};

use crate::{Result, models::Error};

/// The text of a file without its byte order mark, or `None` if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    match fs::read_to_string(path) {
        Ok(text) => Ok(Some(text.trim_start_matches('\u{feff}').to_owned())),
        // A link to nowhere is damage, not absence.
        Err(error) if error.kind() == ErrorKind::NotFound && !path.is_symlink() => Ok(None),
        Err(error) => Err(format!("cannot read {}: {error}", path.display()).into()),
    }
}

/// A JSON object in which a null field counts as absent.
#[derive(Clone)]
pub(crate) struct Fields {
    /// What precedes a field's name in a message.
    origin: String,
    values: Map<String, Value>,
}

impl Fields {
    /// The object in a file, or `None` if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        read_text(path)?.map(|text| Self::parse(path.display(), &text)).transpose()
    }

    pub fn parse(file: impl Display, text: &str) -> Result<Self> {
        let values =
            serde_json::from_str(text).map_err(|error| format!("{file} is not a JSON object: {error}"))?;
        Ok(Fields { origin: format!("{file}: "), values })
    }

    /// These fields, and those of the object `defaults` that are not stated under that name, if only as null.
    pub fn or(&self, defaults: Value) -> Fields {
        let mut all = self.clone();
        for (name, value) in defaults.as_object().into_iter().flatten() {
            all.values.entry(name).or_insert_with(|| value.clone());
        }
        all
    }

    /// The same, with these fields laid over those of `base`.
    pub fn over(&self, base: &Fields) -> Fields {
        self.or(base.values.clone().into())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }

    /// What `read` gives for a field that may be absent.
    pub fn optional<T>(&self, name: &str, read: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        self.get(name).map(|_| read(name)).transpose()
    }

    /// A count that may be 0.
    pub fn whole(&self, name: &str, default: usize, limit: usize) -> Result<usize> {
        self.read_as(name, Some(default), format_args!("a whole number up to {limit}"), |value| {
            usize::try_from(value.as_u64()?).ok().filter(|&count| count <= limit)
        })
    }

    /// A list of `len` things, each of which `convert` reads.
    pub fn list<T>(
        &self,
        name: &str,
        len: usize,
        things: &str,
        convert: impl Fn(&Value) -> Option<T>,
    ) -> Result<Option<Vec<T>>> {
        self.read_as(name, Some(None), format_args!("a list of {len} {things}"), |value| {
            value
                .as_array()
                .filter(|all| all.len() == len)?
                .iter()
                .map(convert)
                .collect::<Option<_>>()
                .map(Some)
        })
    }

    pub fn get(&self, name: &str) -> Option<&Value> {
        self.values.get(name).filter(|value| !value.is_null())
    }

    pub fn is_empty(&self) -> bool {
        self.values.is_empty()
    }

    /// The name under which to read a field that has two. The first wins.
    pub fn spelling<'a>(&self, name: &'a str, other: &'a str) -> &'a str {
        if self.get(name).is_none() && self.get(other).is_some() { other } else { name }
    }

    /// Refuses a field that has different values under its two names.
    pub fn check_alias(&self, name: &str, alias: &str) -> Result {
        match self.get(name).zip(self.get(alias)) {
            Some((a, b)) if a != b => {
                Err(self.refuse(alias, format_args!("which differs from {name} ({a}); keep one of them")))
            }
            _ => Ok(()),
        }
    }

    /// An error that shows the field's value, followed by `problem`.
    pub fn refuse(&self, name: &str, problem: impl Display) -> Error {
        let value = self.get(name).map_or("missing".to_owned(), |value| format!("{:.80}", value.to_string()));
        format!("{}{name} is {value}, {problem}", self.origin).into()
    }

    /// The field as `convert` reads it. It is required unless it has a default.
    pub fn read_as<'a, T>(
        &'a self,
        name: &str,
        default: Option<T>,
        expected: impl Display,
        convert: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Result<T> {
        let value = self.get(name).map_or(default, convert);
        value.ok_or_else(|| self.refuse(name, format_args!("but must be {expected}")))
    }

    pub fn count(&self, name: &str, default: Option<usize>, limit: usize) -> Result<usize> {
        self.read_as(name, default, format_args!("a whole number from 1 to {limit}"), |value| {
            usize::try_from(value.as_u64()?).ok().filter(|count| (1..=limit).contains(count))
        })
    }

    pub fn positive(&self, name: &str, default: Option<f64>) -> Result<f64> {
        self.read_as(name, default, "a positive number in the range of f32", |value| {
            value.as_f64().filter(|&number| number > 0.0 && (number as f32).is_normal())
        })
    }

    pub fn non_negative(&self, name: &str, default: f64) -> Result<f64> {
        self.read_as(name, Some(default), "0 or a positive number in the range of f32", |value| {
            value.as_f64().filter(|&number| number >= 0.0 && (number as f32).is_finite())
        })
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        self.read_as(name, Some(default), "true or false", Value::as_bool)
    }

    pub fn text<'a>(&'a self, name: &str, default: Option<&'a str>) -> Result<&'a str> {
        self.read_as(name, default, "a string", Value::as_str)
    }

    pub fn object(&self, name: &str) -> Result<Option<Fields>> {
        self.read_as(name, Some(None), "an object", |value| {
            Some(Some(Fields {
                origin: format!("{}{name}.", self.origin),
                values: value.as_object()?.clone(),
            }))
        })
    }

    /// Refuses an option that we do not implement, unless it is absent or has the value that turns it off.
    pub fn unsupported_unless(&self, name: &str, off: impl Into<Value>) -> Result {
        let off = off.into();
        match self.get(name) {
            Some(value) if *value != off && value.as_f64().is_none_or(|x| off.as_f64() != Some(x)) => {
                Err(self.refuse(name, "which is not supported"))
            }
            _ => Ok(()),
        }
    }
}
