//! From an HTTP request to its response.

use std::sync::Arc;

use http_body_util::{BodyExt, Either, Full, LengthLimitError, Limited};
use hyper::{
    Method, Request, StatusCode,
    body::{Body, Bytes, Incoming},
    header::{ALLOW, CACHE_CONTROL, CONTENT_TYPE, HeaderValue, RETRY_AFTER, WWW_AUTHENTICATE},
};
use percent_encoding::percent_decode_str;
use serde_json::{Value, json};
use tokio::{task::spawn_blocking, time::timeout};

use super::{
    Server,
    completion::{self, EventStream},
    refusal::{Outcome, Refusal},
    request::{Endpoint, Order},
};

const JSON: &str = "application/json";

type Response = hyper::Response<Either<Full<Bytes>, EventStream>>;

/// A connection without a seat is one too many.
pub async fn respond(server: Arc<Server>, request: Request<Incoming>, has_seat: bool) -> Response {
    let outcome = match has_seat {
        true => route(&server, request).await,
        false => Err(Refusal::busy("the server has too many connections")),
    };
    let response = outcome.unwrap_or_else(|refusal| {
        let mut response = of_json(&refusal.body());
        *response.status_mut() = refusal.status;
        let advice = match refusal.status {
            StatusCode::UNAUTHORIZED => Some((WWW_AUTHENTICATE, "Bearer")),
            StatusCode::SERVICE_UNAVAILABLE => Some((RETRY_AFTER, "1")),
            _ => refusal.allowed.map(|method| (ALLOW, method)),
        };
        response.headers_mut().extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        response
    });
    server.metrics.count_response(response.status());
    response
}

async fn route(server: &Arc<Server>, request: Request<Incoming>) -> Outcome<Response> {
    let (head, body) = request.into_parts();
    let path = head.uri.path();
    if path != "/health" {
        server.guard.check(&head.method, &head.headers)?;
    }
    let only = |method: &'static str| match head.method == method
        || (method == "GET" && head.method == Method::HEAD)
    {
        true => Ok(()),
        false => Err(Refusal::wrong_method(method)),
    };
    let model = || json!({"id": server.name, "object": "model", "created": server.created, "owned_by": "shardstep", "max_model_len": server.length});
    let endpoint = match (path, path.strip_prefix("/v1/models/")) {
        ("/v1/completions", _) => Endpoint::Completions,
        ("/v1/chat/completions", _) => Endpoint::Chat,
        ("/health", _) => return only("GET").map(|()| of_json(&json!({"status": "ok"}))),
        ("/metrics", _) => {
            let text = || Either::Left(server.metrics.text(&server.queue).into());
            return only("GET").map(|()| typed("text/plain; version=0.0.4; charset=utf-8", text()));
        }
        ("/v1/models", _) => {
            return only("GET").map(|()| of_json(&json!({"object": "list", "data": [model()]})));
        }
        (_, Some(name)) => {
            let name = only("GET").map(|()| percent_decode_str(name).decode_utf8_lossy())?;
            return if name == server.name {
                Ok(of_json(&model()))
            } else {
                Err(Refusal::unknown_model(&name, &server.name))
            };
        }
        _ => {
            return Err(Refusal::new(StatusCode::NOT_FOUND, format_args!("there is nothing at {path:.200}")));
        }
    };
    only("POST")?;
    let (body, reader) = (read(server, body).await?, server.clone());
    server.queue.check_room()?;
    let order =
        spawn_blocking(move || Order::parse(&reader, endpoint, &body)).await.map_err(Refusal::internal)??;
    if !order.streams {
        return Ok(typed(JSON, Either::Left(completion::whole(server, order).await?.into())));
    }
    let mut response = typed("text/event-stream", Either::Right(completion::streamed(server.clone(), order)));
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-cache"));
    Ok(response)
}

async fn read(server: &Server, body: Incoming) -> Outcome<Bytes> {
    let &Server { max_body, client_timeout, .. } = server;
    let too_large = || {
        Refusal::new(
            StatusCode::PAYLOAD_TOO_LARGE,
            format_args!("the body has more than {max_body} bytes (--max-body)"),
        )
    };
    if body.size_hint().lower() > max_body as u64 {
        return Err(too_large());
    }
    match timeout(client_timeout, Limited::new(body, max_body).collect()).await {
        Ok(Ok(body)) => Ok(body.to_bytes()),
        Ok(Err(error)) if error.is::<LengthLimitError>() => Err(too_large()),
        Ok(Err(error)) => {
            Err(Refusal::new(StatusCode::BAD_REQUEST, format_args!("cannot read the body: {error}")))
        }
        Err(_) => Err(Refusal::new(
            StatusCode::REQUEST_TIMEOUT,
            format_args!("the body did not arrive within {client_timeout:?} (--client-timeout)"),
        )),
    }
}

fn of_json(value: &Value) -> Response {
    typed(JSON, Either::Left(value.to_string().into()))
}

fn typed(media: &'static str, body: Either<Full<Bytes>, EventStream>) -> Response {
    let mut response = Response::new(body);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(media));
    response
}
