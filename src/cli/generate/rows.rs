//! The prompt on a line of JSON Lines.

use serde_json::{Map, Value};

/// A row that has one of these expects it to count, but only flags set them.
const SETTINGS: [&str; 15] = [
    "frequency_penalty",
    "logit_bias",
    "logprobs",
    "max_completion_tokens",
    "max_new_tokens",
    "max_tokens",
    "min_p",
    "presence_penalty",
    "repetition_penalty",
    "seed",
    "stop",
    "system",
    "temperature",
    "top_k",
    "top_p",
];

/// One prompt of a file.
#[derive(Debug, PartialEq)]
pub enum Row {
    Text(String),
    /// With further variables for the chat template.
    Conversation {
        messages: Vec<Value>,
        variables: Map<String, Value>,
    },
}

impl Row {
    /// An error is worded to follow the name of the line.
    pub fn parse(line: &str) -> Result<Row, String> {
        let value = serde_json::from_str(line).map_err(|error| {
            format!("is not a whole JSON object: {}", error.to_string().replace(" at line 1 ", " at "))
        })?;
        let Value::Object(fields) = value else { return Err("is not a JSON object".into()) };
        let stated = fields.into_iter().filter(|(_, value)| !value.is_null());
        let mut fields = Map::from_iter(stated.map(|(name, value)| (name.trim().to_lowercase(), value)));
        if let Some(name) = SETTINGS.iter().find(|name| fields.contains_key(**name)) {
            return Err(format!(
                "has `{name}`, but only flags give settings, and those hold for all prompts"
            ));
        }
        let messages = match (fields.remove("prompt"), fields.remove("messages")) {
            (Some(Value::String(text)), None) => return Ok(Row::Text(text)),
            (Some(list @ Value::Array(_)), None) => shardstep_training::messages("prompt", &list)?,
            (None, Some(list)) => shardstep_training::messages("messages", &list)?,
            (Some(_), None) => return Err("has a `prompt` that is not text".into()),
            (Some(_), Some(_)) => return Err("has both `prompt` and `messages`; keep one".into()),
            (None, None) => return Err("has neither `prompt` nor `messages`".into()),
        };
        if messages.last().is_some_and(|message| message["role"] == "assistant") {
            return Err("ends with the assistant's message, so there is nothing to answer".into());
        }
        let mut variables = match fields.remove("chat_template_kwargs") {
            Some(Value::Object(variables)) => variables,
            Some(_) => return Err("has `chat_template_kwargs` that are not an object".into()),
            None => Map::new(),
        };
        variables.extend(["tools", "documents"].iter().filter_map(|name| fields.remove_entry(*name)));
        Ok(Row::Conversation { messages, variables })
    }
}
