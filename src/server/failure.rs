//! Errors as HTTP replies.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::json;
use utoipa::ToSchema;

use crate::error::{Error, ErrorKind};

#[derive(Clone, Serialize, ToSchema)]
pub struct Failure {
    #[serde(skip)]
    status: StatusCode,
    #[serde(skip)]
    is_abort: bool,
    /// Whether `param` is a rollout's field, which the route may have another name for.
    #[serde(skip)]
    is_renamable: bool,
    error: Cause,
}

#[derive(Clone, Serialize, ToSchema)]
struct Cause {
    message: String,
    r#type: &'static str,
    /// The request's field that is at fault, where there is one.
    param: Option<String>,
}

impl Failure {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        let r#type = match status.as_u16() {
            401 => "authentication_error",
            403 => "permission_error",
            404 => "not_found_error",
            409 => "conflict_error",
            413 => "request_too_large",
            429 => "rate_limit_error",
            503 => "unavailable_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let error = Cause { message: message.into(), r#type, param: None };
        Self { status, is_abort: false, is_renamable: false, error }
    }

    pub fn not_found(message: impl Into<String>) -> Self {
        Self::new(StatusCode::NOT_FOUND, message)
    }

    pub fn busy(message: &str) -> Self {
        Self::new(StatusCode::TOO_MANY_REQUESTS, format!("{message}; try again later"))
    }

    pub fn of_field(field: &str, why: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, format!("{field} {why}")).for_field(field)
    }

    pub fn status(&self) -> StatusCode {
        self.status
    }

    /// The message, if the request was ended early.
    pub fn abort_message(&self) -> Option<&str> {
        self.is_abort.then_some(&self.error.message)
    }

    pub fn for_field(mut self, field: &str) -> Self {
        self.error.param = Some(field.to_owned());
        self.is_renamable = false;
        self
    }

    /// Gives the field at fault the route's name for it. `names` pairs a rollout's names with the route's.
    pub fn renaming(mut self, names: &[(&str, &str)]) -> Self {
        let field = self.error.param.as_deref().filter(|_| self.is_renamable);
        let Some((ours, theirs)) = names.iter().find(|(ours, _)| Some(*ours) == field) else {
            return self;
        };
        // A message that opens with a plain word, such as `steps`, reads well as it is.
        if let Some(rest) = self.error.message.strip_prefix(ours).filter(|_| ours.contains('_')) {
            self.error.message = format!("{theirs}{rest}");
        }
        self.for_field(theirs)
    }
}

/// Refuses the request unless `is_valid`. The message opens with the field's name.
pub fn check_field(field: &str, is_valid: bool, why: impl Display) -> Result<(), Failure> {
    if is_valid { Ok(()) } else { Err(Failure::of_field(field, why)) }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error.kind() {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorKind::Aborted | ErrorKind::WrongState => StatusCode::CONFLICT,
            ErrorKind::DiskFull => StatusCode::INSUFFICIENT_STORAGE,
            ErrorKind::Busy => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            // The request's own numbers did it, and sending it again would do the same.
            ErrorKind::Overflow => StatusCode::BAD_REQUEST,
            ErrorKind::Failed => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let mut failure = Self::new(status, error.to_string());
        failure.error.param = error.field().map(str::to_owned);
        failure.is_renamable = true;
        failure.is_abort = error.kind() == ErrorKind::Aborted;
        failure
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        if self.status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!("{}", self.error.message);
        }
        let advice = match self.status.as_u16() {
            401 => Some((header::WWW_AUTHENTICATE, "Bearer")),
            429 | 503 => Some((header::RETRY_AFTER, "1")),
            // OpenAI's clients would otherwise send an aborted request again.
            409 => Some((header::HeaderName::from_static("x-should-retry"), "false")),
            _ => None,
        };
        let mut response = (self.status, Json(&self)).into_response();
        response.extensions_mut().insert(self);
        let advice = advice.map(|(name, value)| (name, HeaderValue::from_static(value)));
        response.headers_mut().extend(advice);
        response
    }
}

/// Adds what SGLang's clients look for in a refusal by its weight, adapter and memory routes.
pub async fn with_success_field(mut response: Response) -> Response {
    let Some(Failure { error, .. }) = response.extensions_mut().remove() else { return response };
    let message = &error.message;
    let body =
        json!({"success": false, "message": message, "error_message": message, "error": error});
    let (mut parts, _) = response.into_parts();
    parts.headers.remove(header::CONTENT_LENGTH);
    if parts.status == StatusCode::NOT_FOUND {
        parts.status = StatusCode::BAD_REQUEST;
    }
    (parts, Json(body)).into_response()
}
