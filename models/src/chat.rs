//! A checkpoint's chat template, rendered as transformers renders it.

use std::{collections::BTreeMap, path::Path};

use minijinja::{Environment, ErrorKind, context};
use serde_json::Value;

use crate::{
    Result,
    config::{Fields, read_text},
};

const NAME: &str = "chat template";
/// A bound on the instructions of one rendering, so that no template can run for ever.
const FUEL: u64 = 1_000_000;

/// Wraps a prompt as a user's message, followed by the start of the assistant's answer.
pub struct ChatTemplate {
    environment: Environment<'static>,
}

impl ChatTemplate {
    /// Reads `chat_template.jinja` in a folder, or else the template in its `tokenizer_config.json`.
    pub fn read(folder: &Path) -> Result<Self> {
        let settings = Fields::read(&folder.join("tokenizer_config.json"))?;
        let source = read_text(&folder.join("chat_template.jinja"))?
            .or_else(|| default_template(settings.as_ref()?.get("chat_template")?).map(str::to_owned))
            .ok_or_else(|| {
                format!(
                    "{} has no chat template, in chat_template.jinja or tokenizer_config.json",
                    folder.display()
                )
            })?;

        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_fuel(Some(FUEL));
        environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
        environment.add_function("raise_exception", |message: String| {
            Err::<(), _>(minijinja::Error::new(ErrorKind::InvalidOperation, message))
        });
        for name in ["bos_token", "eos_token", "pad_token", "unk_token"] {
            if let Some(token) = settings.as_ref().and_then(|settings| token_text(settings.get(name)?)) {
                environment.add_global(name, token);
            }
        }
        environment
            .add_template_owned(NAME, source)
            .map_err(|error| format!("cannot parse the chat template of {}: {error}", folder.display()))?;
        Ok(ChatTemplate { environment })
    }

    /// The text of a conversation in which the user has said `message`.
    pub fn render(&self, message: &str) -> Result<String> {
        let messages = [BTreeMap::from([("role", "user"), ("content", message)])];
        let variables = context! { messages, add_generation_prompt => true, tools => (), documents => () };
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

fn token_text(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::json;

    use super::*;

    fn render(settings: Value, file: Option<&str>) -> Result<String> {
        let folder = tempfile::tempdir()?;
        fs::write(folder.path().join("tokenizer_config.json"), settings.to_string())?;
        if let Some(template) = file {
            fs::write(folder.path().join("chat_template.jinja"), template)?;
        }
        ChatTemplate::read(folder.path())?.render(" <b>{{ hi }} ")
    }

    #[test]
    fn templates_are_found_in_each_form() {
        let template = "{{ bos_token }}{% for m in messages %}\n  {% if tools is none %}\n\
                        {{ m.role }}:{{ m['content'].strip() }}{% endif %}{% endfor %}\
                        {% if add_generation_prompt %}{{ eos_token }}{% endif %}";
        let settings = |template: Value| json!({"bos_token": {"content": "<s>"}, "eos_token": "</s>", "chat_template": template});
        let named = json!([{"name": "tools", "template": "no"}, {"name": "default", "template": template}]);
        for (entry, file) in [(json!(template), None), (named, None), (json!("no"), Some(template))] {
            assert_eq!(render(settings(entry), file).unwrap(), "<s>user:<b>{{ hi }}</s>");
        }
    }

    #[test]
    fn missing_and_failing_templates_are_errors() {
        let endless = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}";
        for (file, expected) in [
            (None, "has no chat template"),
            (Some("{% if %}"), "cannot parse"),
            (Some("{{ raise_exception('needs a system message') }}"), "needs a system message"),
            (Some(endless), "fuel"),
        ] {
            let message = render(json!({}), file).unwrap_err().to_string();
            assert!(message.contains(expected), "{message}");
        }
    }
}
