//! The environment variables of `huggingface_hub`, with its meanings.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use encoding_rs::UTF_8;
use reqwest::Url;

use crate::error::{Result, invalid, require};

const DEFAULT_ENDPOINT: &str = "https://huggingface.co";
const DEFAULT_DOWNLOAD_TIMEOUT: Duration = Duration::from_secs(60);
const DEFAULT_ETAG_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Settings {
    pub endpoint: Url,
    pub cache: PathBuf,
    pub token: Option<String>,
    pub is_offline: bool,
    pub uses_symlinks: bool,
    pub shows_progress: bool,
    /// How long a download may go without a byte.
    pub download_timeout: Duration,
    /// How long the hub may take to say whether a cached file is current.
    pub etag_timeout: Duration,
}

/// The first of these variables that is set and not empty.
fn variable(names: &[&str]) -> Option<String> {
    names.iter().find_map(|name| env::var(name).ok().filter(|value| !value.is_empty()))
}

fn is_true(names: &[&str]) -> bool {
    variable(names).is_some_and(|text| ["1", "ON", "YES", "TRUE"].contains(&&*text.to_uppercase()))
}

/// Expands `~` and `$NAME`, which no shell has done for a value from a `.env` or a YAML file.
fn path(names: &[&str]) -> Option<PathBuf> {
    let home = || env::home_dir()?.into_os_string().into_string().ok();
    let lookup = |name: &str| env::var(name).ok();
    Some(shellexpand::full_with_context_no_errors(&variable(names)?, home, lookup).as_ref().into())
}

/// Zero means the default.
fn seconds(name: &str) -> Result<Option<Duration>> {
    let Some(text) = variable(&[name]) else { return Ok(None) };
    let count: u32 =
        text.trim().parse().map_err(|_| invalid!("{name} must be whole seconds, not `{text}`"))?;
    Ok((count > 0).then(|| Duration::from_secs(count.into())))
}

fn token(home: &Path) -> Result<Option<String>> {
    if is_true(&["HF_HUB_DISABLE_IMPLICIT_TOKEN"]) {
        return Ok(None);
    }
    let given = variable(&["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"]);
    let (text, source) = match given.filter(|text| !text.trim().is_empty()) {
        Some(text) => (text, "HF_TOKEN".to_owned()),
        None => {
            let file = path(&["HF_TOKEN_PATH"]).unwrap_or(home.join("token"));
            let bytes = std::fs::read(&file).unwrap_or_default();
            (UTF_8.decode(&bytes).0.into_owned(), file.display().to_string())
        }
    };
    let token = text.trim();
    let is_ascii = token.chars().all(|c| c.is_ascii_graphic());
    require!(is_ascii, "the token in {source} has a space or a character that is not ASCII");
    Ok((!token.is_empty()).then(|| token.to_owned()))
}

impl Settings {
    pub fn from_environment() -> Result<Self> {
        let user_cache =
            path(&["XDG_CACHE_HOME"]).or_else(|| Some(env::home_dir()?.join(".cache")));
        let home = path(&["HF_HOME"]).or(user_cache.map(|folder| folder.join("huggingface")));
        let home = home
            .ok_or_else(|| invalid!("there is no home folder for the hub's cache; set HF_HOME"))?;
        let endpoint = variable(&["HF_ENDPOINT"]).unwrap_or(DEFAULT_ENDPOINT.to_owned());
        let endpoint =
            Url::parse(&endpoint).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let download_timeout =
            seconds("HF_HUB_DOWNLOAD_TIMEOUT")?.unwrap_or(DEFAULT_DOWNLOAD_TIMEOUT);
        Ok(Self {
            endpoint: endpoint
                .ok_or_else(|| invalid!("HF_ENDPOINT must be a URL, such as {DEFAULT_ENDPOINT}"))?,
            cache: path(&["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]).unwrap_or(home.join("hub")),
            token: token(&home)?,
            is_offline: is_true(&["HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]),
            uses_symlinks: !is_true(&["HF_HUB_DISABLE_SYMLINKS"]),
            shows_progress: !is_true(&["HF_HUB_DISABLE_PROGRESS_BARS"]),
            download_timeout,
            etag_timeout: seconds("HF_HUB_ETAG_TIMEOUT")?
                .unwrap_or(DEFAULT_ETAG_TIMEOUT.min(download_timeout)),
        })
    }
}
