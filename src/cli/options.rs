//! The flags that follow from the table of options.

use std::path::PathBuf;

use clap::error::{ContextKind, ContextValue};
use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches};

use crate::config::sglang::{self, Arity};
use crate::config::{Config, Resolver};
use crate::error::{Error, Result, from_json, invalid};
use crate::logging;
use crate::options::table::{self, Group, OPTIONS, Spec};
use crate::options::value::Kind;

pub type ModelFlags = OptionFlags<false>;
pub type ServerFlags = OptionFlags<true>;

pub struct OptionFlags<const SERVER: bool> {
    given: Vec<(&'static str, String)>,
    file: Option<PathBuf>,
    /// Python's keywords, which come on standard input.
    pub keywords: serde_json::Map<String, serde_json::Value>,
}

impl<const SERVER: bool> OptionFlags<SERVER> {
    fn specs() -> impl Iterator<Item = &'static Spec> {
        OPTIONS.iter().filter(|spec| {
            spec.group.is_for_every_command() || (SERVER && spec.group != Group::Derived)
        })
    }

    fn sglang() -> impl Iterator<Item = (&'static str, Arity)> {
        sglang::accepted().filter(|_| SERVER)
    }

    /// The warnings about the keywords and the file, for a launcher whose server runs elsewhere.
    pub fn check(&self) -> Result<Vec<String>> {
        let mut resolver = Resolver::new();
        resolver.read_keywords(&self.keywords)?;
        self.file.iter().try_for_each(|file| resolver.read_file(file))?;
        Ok(resolver.unresolved()?.warnings().to_vec())
    }

    fn resolver(&self) -> Result<Resolver> {
        let mut resolver = Resolver::new();
        self.given.iter().try_for_each(|(name, value)| resolver.set(name, value))?;
        resolver.read_keywords(&self.keywords)?;
        resolver.read_environment()?;
        self.file.iter().try_for_each(|file| resolver.read_file(file))?;
        Ok(resolver)
    }

    /// Only a server's options go through the steps; other commands check a model as they load it.
    pub fn config(&self) -> Result<Config> {
        // So that an error in another option is logged in this format too.
        let flag = self.given.iter().find(|(name, _)| *name == "log_format");
        let format =
            flag.map(|(_, text)| text.clone()).or(std::env::var("ROLLFLOW_LOG_FORMAT").ok());
        if let Ok(format) = from_json(format.into()) {
            logging::configure(logging::Settings { format, ..logging::settings() });
        }
        let resolver = self.resolver()?;
        let mut config = resolver.unresolved()?;
        // Before the steps, which may download files and compile kernels.
        logging::configure(logging::Settings {
            level: from_json(config.value("log_level").clone())?,
            format: from_json(config.value("log_format").clone())?,
        });
        if SERVER {
            config = resolver.resolve()?;
        }
        config.warnings().iter().for_each(|warning| tracing::warn!("{warning}"));
        Ok(config)
    }
}

fn flag(spec: &Spec) -> Arg {
    let dashed = |name: &&str| name.replace('_', "-");
    let arg = Arg::new(spec.name())
        .long(dashed(&spec.name()))
        .visible_aliases(spec.names[1..].iter().map(dashed))
        .help_heading(if spec.group.is_for_every_command() { "Model" } else { "Server" })
        .hide_short_help(spec.kind == Kind::One)
        .value_name(spec.kind.placeholder())
        .help(spec.help);
    let with_default = format!("{} [default: {}]", spec.help, spec.default);
    match spec.kind {
        Kind::Switch => arg.num_args(0..=1).require_equals(true).default_missing_value("true"),
        Kind::Paths(_) => arg.action(ArgAction::Append),
        _ if spec.default.is_empty() => arg.allow_negative_numbers(true),
        _ => arg.allow_negative_numbers(true).help(with_default),
    }
}

fn sglang_flag((name, arity): (&'static str, Arity)) -> Arg {
    let arg = Arg::new(name).long(name.replace('_', "-")).hide(true).allow_negative_numbers(true);
    match arity {
        Arity::Switch => arg.num_args(0..=1).default_missing_value("true"),
        Arity::One => arg,
        Arity::Many => arg.num_args(1..),
    }
}

impl<const SERVER: bool> Args for OptionFlags<SERVER> {
    fn augment_args(command: Command) -> Command {
        let file = Arg::new("config")
            .long("config")
            .value_name("FILE")
            .value_parser(clap::value_parser!(PathBuf))
            .help_heading("Model")
            .help("Options in TOML or JSON; flags and ROLLFLOW_* variables win over it");
        command.args(Self::specs().map(flag)).args(Self::sglang().map(sglang_flag)).arg(file)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<const SERVER: bool> FromArgMatches for OptionFlags<SERVER> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let names = Self::specs().map(Spec::name).chain(Self::sglang().map(|(name, _)| name));
        let given = names.filter_map(|name| {
            let values: Vec<String> = matches.get_many(name)?.cloned().collect();
            Some((name, values.join("\n")))
        });
        let named =
            std::env::var_os("ROLLFLOW_CONFIG").filter(|path| !path.is_empty()).map(PathBuf::from);
        let file = matches.get_one("config").cloned().or(named);
        Ok(Self { given: given.collect(), file, keywords: serde_json::Map::new() })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}

/// A better error than clap's for a flag that is retired, or that asks for what we lack.
pub fn explain(error: &clap::Error) -> Option<Error> {
    let Some(ContextValue::String(flag)) = error.get(ContextKind::InvalidArg) else { return None };
    let name = flag.strip_prefix("--")?.replace('-', "_");
    let retired = table::successor(&name)
        .map(|new| invalid!("{flag} is retired; use --{}", new.replace('_', "-")));
    retired.or(sglang::why_unsupported(&name).map(|why| invalid!("{flag} is refused: {why}")))
}
