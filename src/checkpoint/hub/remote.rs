//! Requests to the hub, and what its answers mean.

use std::time::Duration;

use reqwest::blocking::{Client, Response};
use reqwest::header::{ACCEPT_ENCODING, CONTENT_LENGTH, ETAG, LOCATION, RANGE, RETRY_AFTER};
use reqwest::{StatusCode, Url, redirect};

use super::settings::Settings;
use super::{is_commit, is_plain_name};
use crate::error::{Result, failed};

const MAX_REDIRECTS: usize = 10;

/// A file at one commit.
#[derive(Clone)]
pub struct Metadata {
    pub commit: String,
    /// The file's checksum, and its blob's name in the cache.
    pub etag: String,
    pub size: Option<u64>,
}

pub enum Head {
    Found(Metadata),
    /// With the commit that lacks it, if the hub says.
    Missing(Option<String>),
}

/// Why a request failed.
#[derive(Debug, thiserror::Error)]
pub enum Failure {
    /// No answer came, or it broke off.
    #[error("{0}")]
    Connection(String),
    /// A status that may pass, and how long the hub asks us to wait.
    #[error("the hub answered {status}")]
    Busy { status: StatusCode, wait: Option<Duration> },
    /// The repository is gated, private or unknown.
    #[error("the hub answered {0}")]
    Refused(StatusCode),
    #[error("the hub has no such revision")]
    NoRevision,
    /// Asking again would not help.
    #[error("{0}")]
    Fatal(String),
}

impl Failure {
    /// Only the innermost cause is named. The others repeat the URL, which may be signed.
    pub fn of_connection(error: &(dyn std::error::Error + 'static), timeout: Duration) -> Self {
        let causes = || std::iter::successors(Some(error), |error| error.source());
        let is_timeout =
            causes().any(|cause| cause.downcast_ref().is_some_and(reqwest::Error::is_timeout));
        Self::Connection(match causes().last().filter(|_| !is_timeout) {
            Some(cause) => format!("the connection to the hub failed: {cause}"),
            None => format!("the hub sent nothing for {timeout:?}"),
        })
    }

    fn of_status(response: &Response) -> Self {
        let status = response.status();
        match status.as_u16() {
            _ if header(response, "x-error-code") == Some("RevisionNotFound") => Self::NoRevision,
            401 | 403 | 404 => Self::Refused(status),
            408 | 429 | 500 | 502..=504 => Self::Busy { status, wait: asked_wait(response) },
            _ => Self::Fatal(format!("the hub answered {status}")),
        }
    }
}

pub fn header(response: &Response, name: impl reqwest::header::AsHeaderName) -> Option<&str> {
    response.headers().get(name)?.to_str().ok()
}

/// From `RateLimit: "resolvers";r=0;t=55`, or else from `Retry-After`.
fn asked_wait(response: &Response) -> Option<Duration> {
    let field = |name| {
        let mut fields = header(response, "ratelimit")?.split(';');
        fields.find_map(|field| field.trim().strip_prefix(name)?.parse::<u32>().ok())
    };
    let reset = field("t=").filter(|_| field("r=") == Some(0));
    let seconds = reset.or_else(|| header(response, RETRY_AFTER)?.trim().parse().ok())?;
    Some(Duration::from_secs(seconds.into()))
}

pub struct Remote {
    client: Client,
    pub settings: Settings,
    id: String,
}

impl Remote {
    pub fn new(settings: &Settings, id: &str) -> Result<Self> {
        let client = Client::builder()
            .user_agent(concat!("rollflow/", env!("CARGO_PKG_VERSION")))
            .redirect(redirect::Policy::none())
            // A blocking client's time-out applies to each read.
            .timeout(settings.download_timeout)
            .build();
        let client = client.map_err(|error| {
            failed!("cannot reach the hub: {}", std::error::Error::source(&error).unwrap_or(&error))
        })?;
        Ok(Self { client, settings: settings.clone(), id: id.to_owned() })
    }

    fn url(&self, revision: &str, file: &str) -> Url {
        let mut url = self.settings.endpoint.clone();
        if let Ok(mut segments) = url.path_segments_mut() {
            let path = self.id.split('/').chain(["resolve", revision]).chain(file.split('/'));
            segments.pop_if_empty().extend(path);
        }
        url
    }

    /// Large files are redirected to a storage host, which must not see the token. The hub's own
    /// answer describes the file, so a HEAD stops there.
    fn send(&self, mut url: Url, purpose: Purpose) -> Result<Response, Failure> {
        let Settings { endpoint, token, download_timeout, .. } = &self.settings;
        for _ in 0..MAX_REDIRECTS {
            let get = || self.client.get(url.clone());
            let (mut request, timeout) = match purpose {
                Purpose::Head { timeout } => {
                    (self.client.head(url.clone()).timeout(timeout), timeout)
                }
                Purpose::Get { start: 0 } => (get(), *download_timeout),
                Purpose::Get { start } => {
                    (get().header(RANGE, format!("bytes={start}-")), *download_timeout)
                }
            };
            if let Some(token) = token.as_ref().filter(|_| url.origin() == endpoint.origin()) {
                request = request.bearer_auth(token);
            }
            let response = request.header(ACCEPT_ENCODING, "identity").send();
            let response = response.map_err(|error| match error.is_builder() {
                true => Failure::Fatal("the hub's redirect is malformed".to_owned()),
                false => Failure::of_connection(&error.without_url(), timeout),
            })?;
            let is_described = matches!(purpose, Purpose::Head { .. })
                && response.headers().contains_key("x-linked-size");
            let location = header(&response, LOCATION).and_then(|location| url.join(location).ok());
            match location.filter(|_| response.status().is_redirection() && !is_described) {
                Some(next) => url = next,
                None => return Ok(response),
            }
        }
        Err(Failure::Fatal("the hub redirects without end".to_owned()))
    }

    pub fn head(&self, revision: &str, file: &str, timeout: Duration) -> Result<Head, Failure> {
        let response = self.send(self.url(revision, file), Purpose::Head { timeout })?;
        // Both become paths in the cache, so neither is taken on trust.
        let commit =
            header(&response, "x-repo-commit").filter(|text| is_commit(text)).map(str::to_owned);
        let etag = header(&response, "x-linked-etag").or(header(&response, ETAG));
        let etag = etag.map(|text| text.trim_start_matches("W/").trim_matches('"'));
        let status = response.status();
        if status == StatusCode::NOT_FOUND
            && matches!(header(&response, "x-error-code"), None | Some("EntryNotFound"))
        {
            return Ok(Head::Missing(commit));
        }
        if !status.is_success() && !status.is_redirection() {
            return Err(Failure::of_status(&response));
        }
        let (Some(commit), Some(etag)) = (commit, etag.filter(|text| is_plain_name(text))) else {
            let why = "the answer names no commit or checksum, so it is not the hub's; see HF_ENDPOINT and any proxy";
            return Err(Failure::Fatal(why.to_owned()));
        };
        let length = header(&response, CONTENT_LENGTH).filter(|_| status.is_success());
        let size = header(&response, "x-linked-size").or(length).and_then(|text| text.parse().ok());
        Ok(Head::Found(Metadata { commit, etag: etag.to_owned(), size }))
    }

    /// Asks for the file from byte `start` on. It goes by way of the hub each time, since the storage
    /// host's signed address expires.
    pub fn read(&self, commit: &str, file: &str, start: u64) -> Result<Response, Failure> {
        let response = self.send(self.url(commit, file), Purpose::Get { start })?;
        match response.status() {
            StatusCode::OK | StatusCode::PARTIAL_CONTENT => Ok(response),
            _ => Err(Failure::of_status(&response)),
        }
    }
}

#[derive(Clone, Copy)]
enum Purpose {
    Head { timeout: Duration },
    Get { start: u64 },
}
