//! Conversations in the forms that data sets have them, as messages with a `role` and a `content`.

use serde_json::{Value, json};

/// What ShareGPT calls the roles.
const SPEAKERS: [(&str, &str); 5] = [
    ("human", "user"),
    ("gpt", "assistant"),
    ("chatgpt", "assistant"),
    ("model", "assistant"),
    ("observation", "tool"),
];
const ROLES: [&str; 7] = ["system", "developer", "user", "assistant", "tool", "ipython", "function"];

pub(super) fn message(role: &str, content: &str) -> Value {
    json!({"role": role, "content": content})
}

/// The messages in the field with this `name`. An error is worded to follow the name of its row.
pub fn messages(name: &str, list: &Value) -> Result<Vec<Value>, String> {
    let list = list.as_array().ok_or_else(|| format!("has a `{name}` that is not a list of messages"))?;
    let each = |(turn, number)| {
        usual_form(turn).map_err(|why| format!("has a message {number} in `{name}` that {why}"))
    };
    list.iter().zip(1..).map(each).collect()
}

fn usual_form(turn: &Value) -> Result<Value, String> {
    let Value::Object(mut fields) = without_nulls(turn) else { return Err("is not an object".into()) };
    let mut take = |names: [&str; 2]| {
        let key = fields.keys().find(|key| names.contains(&&*key.trim().to_lowercase()))?.clone();
        fields.remove(&key)
    };
    let (role, content) = (take(["role", "from"]), take(["content", "value"]));
    let role = role.as_ref().and_then(Value::as_str).ok_or("has no `role`")?.trim().to_lowercase();
    let role = SPEAKERS.iter().find(|pair| pair.0 == role).map_or(&*role, |pair| pair.1);
    if !ROLES.contains(&role) {
        let role = role.escape_debug().to_string();
        return Err(format!("has the role `{role:.40}`, which is none of {}", ROLES.join(", ")));
    }
    if fields.get("weight").is_some_and(|weight| weight.as_f64() != Some(1.0)) {
        return Err("has a `weight`, which is not supported".into());
    }
    let content = match content {
        Some(Value::String(text)) => text,
        Some(Value::Array(parts)) => {
            let texts = parts.iter().map(|part| part["text"].as_str());
            texts.collect::<Option<_>>().ok_or("has a part that is not text")?
        }
        None if fields.contains_key("tool_calls") => String::new(),
        _ => return Err("has no `content` that is text".into()),
    };
    fields.retain(|_, value| *value != json!([]));
    fields.extend([("role".into(), role.into()), ("content".into(), content.into())]);
    Ok(fields.into())
}

/// Parquet gives each object every field that any has.
pub(super) fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Array(items) => items.iter().map(without_nulls).collect(),
        Value::Object(fields) => fields
            .iter()
            .filter(|field| !field.1.is_null())
            .map(|(name, item)| (name, without_nulls(item)))
            .collect(),
        other => other.clone(),
    }
}
