//! Errors in OpenAI's shape.

use std::fmt::Display;

use hyper::StatusCode;
use serde_json::{Value, json};

pub type Outcome<T = ()> = Result<T, Refusal>;

/// Why a request gets no answer. It may quote the request, so it goes only to the client.
pub struct Refusal {
    pub status: StatusCode,
    /// The method that the path does take.
    pub allowed: Option<&'static str>,
    message: String,
    param: Option<String>,
    code: Option<&'static str>,
}

impl Refusal {
    pub fn new(status: StatusCode, message: impl Display) -> Self {
        Refusal { status, allowed: None, message: message.to_string(), param: None, code: None }
    }

    /// A 400 whose message is the field's name and then its `problem`.
    pub fn field(name: &str, problem: impl Display) -> Self {
        Refusal::new(StatusCode::BAD_REQUEST, format_args!("`{name}` {problem}")).param(name)
    }

    pub fn internal(cause: impl Display) -> Self {
        Refusal::new(StatusCode::INTERNAL_SERVER_ERROR, cause)
    }

    pub fn busy(cause: impl Display) -> Self {
        Refusal::new(StatusCode::SERVICE_UNAVAILABLE, format_args!("{cause}; try again later"))
            .code("overloaded")
    }

    pub fn unknown_model(asked: &str, served: &str) -> Self {
        let message = format!("the model `{asked:.200}` is not served here; this server has `{served}`");
        Refusal::new(StatusCode::NOT_FOUND, message).param("model").code("model_not_found")
    }

    pub fn wrong_method(allowed: &'static str) -> Self {
        let refusal =
            Refusal::new(StatusCode::METHOD_NOT_ALLOWED, format_args!("this path takes only {allowed}"));
        Refusal { allowed: Some(allowed), ..refusal }
    }

    pub fn param(self, name: &str) -> Self {
        Refusal { param: Some(name.into()), ..self }
    }

    pub fn code(self, code: &'static str) -> Self {
        Refusal { code: Some(code), ..self }
    }

    pub fn body(&self) -> Value {
        let kind = if self.status.is_server_error() { "server_error" } else { "invalid_request_error" };
        json!({"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}})
    }
}
