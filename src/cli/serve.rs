//! `rollflow serve` and `rollflow config`.

use clap::Args;

use super::launched;
use super::options::ServerFlags;
use super::terminal::{self, Bars, escape_controls};
use crate::error::Result;
use crate::logging;
use crate::server::Server;

#[derive(Args)]
pub struct Serve {
    /// Read more options as JSON from standard input, and exit when this process does
    #[arg(long, hide = true, value_parser = clap::value_parser!(i32).range(1..))]
    launched_by: Option<i32>,
    #[command(flatten)]
    options: ServerFlags,
}

impl Serve {
    pub fn run(mut self) -> Result<()> {
        if let Some(launcher) = self.launched_by {
            launched::exit_with(launcher);
            self.options.keywords = launched::keywords()?;
        }
        let server = Server::bind(self.options.config()?)?;
        let url = format!("http://{}", server.address());
        logging::use_writer_thread();
        tracing::info!(url, version = env!("CARGO_PKG_VERSION"), "listening");
        let bars = std::sync::Arc::new(Bars::default());
        let loading_bars = bars.clone();
        server.run_reporting(
            move |progress| loading_bars.reporter()(progress),
            move || {
                bars.clear();
                tracing::info!(url, "ready");
                logging::flush();
                terminal::print(&url).ok();
            },
        )
    }
}

#[derive(Args)]
pub struct Config {
    /// Print JSON, which adds the raw input and the steps
    #[arg(long)]
    json: bool,
    /// Only check the options that come as JSON on standard input, and print the warnings as JSON
    #[arg(long, hide = true)]
    check_keywords: bool,
    #[command(flatten)]
    options: ServerFlags,
}

impl Config {
    pub fn run(mut self) -> Result<()> {
        if self.check_keywords {
            self.options.keywords = launched::keywords()?;
            return terminal::print(&serde_json::json!(self.options.check()?).to_string());
        }
        let config = self.options.config()?;
        if self.json {
            return terminal::print(&format!("{:#}", config.to_json()));
        }
        let lines = config.entries().map(|(name, value, origin)| {
            let value = if value.is_null() { "-".to_owned() } else { value.to_string() };
            escape_controls(&format!("{name:<30} {value:<20} {origin}"))
        });
        terminal::print(&lines.collect::<Vec<_>>().join("\n"))
    }
}
