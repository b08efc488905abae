//! A checkpoint's chat template, rendered as transformers renders it.

mod jinja;
mod python;
#[cfg(test)]
mod tests;

use std::{collections::BTreeMap, path::Path};

use minijinja::{Environment, context, value::merge_maps};
use serde_json::{Map, Value};

use crate::{
    Result,
    config::{Fields, read_text},
};

const NAME: &str = "chat template";

/// Turns a conversation into text.
pub(crate) struct ChatTemplate {
    environment: Environment<'static>,
    pub source: String,
}

impl ChatTemplate {
    /// Reads `chat_template.jinja` in a folder, or else the template in its `tokenizer_config.json`. The template's
    /// clock stands still at this moment, so that all prompts have one date.
    pub fn read(folder: &Path, named_tokens: &BTreeMap<String, String>) -> Result<Self> {
        let settings = Fields::read(&folder.join("tokenizer_config.json"))?;
        let source = read_text(&folder.join("chat_template.jinja"))?
            .or_else(|| default_template(settings.as_ref()?.get("chat_template")?).map(str::to_owned))
            .ok_or_else(|| {
                format!(
                    "{} has no chat template, in chat_template.jinja or tokenizer_config.json",
                    folder.display()
                )
            })?;

        let mut environment = jinja::environment(jiff::ZonedDateTime::now().datetime());
        for (name, spelling) in named_tokens {
            environment.add_global(name.clone(), spelling.as_str());
        }
        jinja::add_template(&mut environment, NAME, &source)
            .map_err(|error| format!("cannot parse the chat template of {}: {error}", folder.display()))?;
        Ok(ChatTemplate { environment, source })
    }

    /// Each message is a role and a text.
    pub fn render(&self, messages: &[[String; 2]]) -> Result<String> {
        let add_generation_prompt = messages.last().is_none_or(|[role, _]| role != "assistant");
        let messages = Vec::from_iter(messages.iter().map(|[role, content]| context! { role, content }));
        self.render_with(&messages, add_generation_prompt, &context! {})
    }

    /// The prompt for the assistant's next turn, at the time of this call, as a program that runs for days needs it.
    pub fn render_now(&self, messages: &[Value], variables: &Map<String, Value>) -> Result<String> {
        let messages = Vec::from_iter(messages.iter().map(minijinja::Value::from_serialize));
        let clock = context! { strftime_now => jinja::clock(jiff::ZonedDateTime::now().datetime()) };
        self.render_with(&messages, true, &merge_maps([minijinja::Value::from_serialize(variables), clock]))
    }

    /// Renders messages with any fields, and with further `variables`, such as `tools`.
    pub fn render_with(
        &self,
        messages: &[minijinja::Value],
        add_generation_prompt: bool,
        variables: &minijinja::Value,
    ) -> Result<String> {
        let defaults = context! { tools => (), documents => () };
        let variables =
            merge_maps([defaults, variables.clone(), context! { messages, add_generation_prompt }]);
        let text = self.environment.get_template(NAME)?.render(variables);
        Ok(text.map_err(|error| format!("the chat template failed: {error}"))?)
    }
}

/// The only template, or the default one of a named list.
fn default_template(templates: &Value) -> Option<&str> {
    match templates {
        Value::Array(named) => named.iter().find(|entry| entry["name"] == "default")?["template"].as_str(),
        template => template.as_str(),
    }
}
