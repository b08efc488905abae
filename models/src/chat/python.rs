//! The parts of Python that chat templates use: methods of strings, and `json.dumps`.

use minijinja::{
    Error, State, Value,
    value::{Kwargs, ValueKind, from_args},
};

use super::jinja::invalid;

/// Deeper values are refused, as a namespace can hold itself.
const DEEPEST: usize = 100;

/// Adds to the methods of `pycompat`, and counts in characters where that counts in bytes.
pub(super) fn call_method(
    state: &State,
    value: &Value,
    method: &str,
    args: &[Value],
) -> Result<Value, Error> {
    let others = || minijinja_contrib::pycompat::unknown_method_callback(state, value, method, args);
    let Some(text) = value.as_str() else { return others() };
    let part = || from_args::<(&str,)>(args).map(|(part,)| part);
    let characters = |bytes: Option<usize>| bytes.map(|bytes| text[..bytes].chars().count() as i64);
    Ok(match method {
        "find" => characters(text.find(part()?)).unwrap_or(-1).into(),
        "rfind" => characters(text.rfind(part()?)).unwrap_or(-1).into(),
        "index" => characters(text.find(part()?)).ok_or_else(|| invalid("substring not found"))?.into(),
        "count" => text.matches(part()?).count().into(),
        "removeprefix" => text.strip_prefix(part()?).unwrap_or(text).into(),
        "removesuffix" => text.strip_suffix(part()?).unwrap_or(text).into(),
        "partition" => {
            let separator = part()?;
            Value::from_iter(text.split_once(separator).map_or([text, "", ""], |(a, b)| [a, separator, b]))
        }
        "rpartition" => {
            let separator = part()?;
            Value::from_iter(text.rsplit_once(separator).map_or(["", "", text], |(a, b)| [a, separator, b]))
        }
        "rsplit" => {
            let (separator, cuts): (&str, Option<i64>) = from_args(args)?;
            let most = usize::try_from(cuts.unwrap_or(-1)).map_or(usize::MAX, |cuts| cuts + 1);
            Value::from_iter(Vec::from_iter(text.rsplitn(most, separator)).into_iter().rev())
        }
        _ => return others(),
    })
}

/// The `tojson` filter, which is `json.dumps` with its options.
pub(super) fn to_json(value: &Value, options: Kwargs) -> Result<String, Error> {
    let flag =
        |name| options.get::<Option<Value>>(name).map(|value| value.is_some_and(|value| value.is_true()));
    let indent = options.get::<Option<Value>>("indent")?.filter(|indent| !indent.is_none());
    let indent = indent.map(|indent| match indent.as_usize() {
        Some(spaces) => " ".repeat(spaces.min(DEEPEST)),
        None => indent.to_string(),
    });
    let [comma, colon] = match options.get::<Option<Vec<String>>>("separators")? {
        Some(separators) => separators.try_into().map_err(|_| invalid("`separators` must be a pair"))?,
        None => [if indent.is_some() { "," } else { ", " }, ": "].map(String::from),
    };
    let (is_ascii, sorts_keys) = (flag("ensure_ascii")?, flag("sort_keys")?);
    options.assert_all_used()?;
    Json { indent, comma, colon, is_ascii, sorts_keys }.dump(value, 0)
}

struct Json {
    indent: Option<String>,
    comma: String,
    colon: String,
    is_ascii: bool,
    sorts_keys: bool,
}

impl Json {
    fn dump(&self, value: &Value, depth: usize) -> Result<String, Error> {
        if depth > DEEPEST {
            return Err(invalid("the value is nested too deeply for JSON"));
        }
        let (open, items, close): (_, Result<Vec<_>, _>, _) = match value.kind() {
            ValueKind::Seq | ValueKind::Iterable => {
                ('[', value.try_iter()?.map(|item| self.dump(&item, depth + 1)).collect(), ']')
            }
            ValueKind::Map => {
                let mut keys = Vec::from_iter(value.try_iter()?);
                if self.sorts_keys {
                    keys.sort();
                }
                let entry = |key: &Value| {
                    let item = self.dump(&value.get_item(key)?, depth + 1)?;
                    Ok([self.scalar(&key.to_string().into())?, item].join(&self.colon))
                };
                ('{', keys.iter().map(entry).collect(), '}')
            }
            _ => return self.scalar(value),
        };
        let items = items?;
        let indent = self.indent.as_ref().filter(|_| !items.is_empty());
        let [inner, outer] = [depth + 1, depth]
            .map(|depth| indent.map(|indent| format!("\n{}", indent.repeat(depth))).unwrap_or_default());
        Ok(format!("{open}{inner}{}{outer}{close}", items.join(&format!("{}{inner}", self.comma))))
    }

    fn scalar(&self, value: &Value) -> Result<String, Error> {
        let json = serde_json::to_string(value).map_err(invalid)?;
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).to_string(),
            _ => format!("\\u{unit:04x}"),
        };
        Ok(if self.is_ascii { json.encode_utf16().map(escape).collect() } else { json })
    }
}
