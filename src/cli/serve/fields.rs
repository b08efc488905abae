//! Reading a JSON object of a request so that no field is passed over in silence.

use std::{fmt::Display, ops::RangeInclusive};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::refusal::{Outcome, Refusal};

/// The fields that nobody has taken yet. A null one counts as absent.
pub struct Fields {
    /// What precedes a field's name in a message, such as `messages[2].`.
    path: String,
    values: Map<String, Value>,
}

impl Fields {
    pub fn new(path: String, mut values: Map<String, Value>) -> Self {
        values.retain(|_, value| !value.is_null());
        Fields { path, values }
    }

    /// The object that is the field `name`.
    pub fn within(name: String, value: Value) -> Outcome<Self> {
        match value {
            Value::Object(values) => Ok(Fields::new(name + ".", values)),
            _ => Err(Refusal::field(&name, "must be an object")),
        }
    }

    pub fn name(&self, name: &str) -> String {
        format!("{}{name:.100}", self.path)
    }

    pub fn refuse(&self, name: &str, problem: impl Display) -> Refusal {
        Refusal::field(&self.name(name), problem)
    }

    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.values.remove(name)
    }

    pub fn take<T: DeserializeOwned>(&mut self, name: &str, expected: impl Display) -> Outcome<Option<T>> {
        let value = self.value(name).map(serde_json::from_value).transpose();
        value.map_err(|_| self.refuse(name, format_args!("must be {expected}")))
    }

    pub fn require<T: DeserializeOwned>(&mut self, name: &str, expected: &str) -> Outcome<T> {
        self.take(name, expected)?
            .ok_or_else(|| self.refuse(name, format_args!("is missing; it must be {expected}")))
    }

    pub fn flag(&mut self, name: &str) -> Outcome<bool> {
        Ok(self.take(name, "true or false")?.unwrap_or(false))
    }

    /// A number within `range`, which is whole if `T` is.
    pub fn number<T>(&mut self, name: &str, kind: &str, range: RangeInclusive<T>) -> Outcome<Option<T>>
    where
        T: DeserializeOwned + PartialOrd + Display,
    {
        let expected = format!("{kind} from {} to {}", range.start(), range.end());
        match self.take(name, &expected)? {
            Some(number) if !range.contains(&number) => {
                Err(self.refuse(name, format_args!("must be {expected}")))
            }
            number => Ok(number),
        }
    }

    /// Refuses any field that is left, unless `harmless` lists its value under its name, or has `true` there for any value.
    pub fn finish(&self, harmless: &Value) -> Outcome {
        for (name, value) in &self.values {
            let is_same = |own: &Value| own == value || own.is_number() && own.as_f64() == value.as_f64();
            match &harmless[name] {
                Value::Bool(true) => {}
                Value::Array(neutral) if neutral.iter().any(is_same) => {}
                Value::Array(neutral) if !neutral.is_empty() => {
                    return Err(self.refuse(name, format_args!("is not supported, except as {}", neutral[0])));
                }
                _ => return Err(self.refuse(name, "is not supported")),
            }
        }
        Ok(())
    }
}
