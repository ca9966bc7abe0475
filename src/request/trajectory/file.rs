//! A trajectory, and reading and writing it.

use std::io::{self, Write};
use std::path::Path;

use super::tokens::unpadded;
use super::validate::{self, Axis};
use crate::error::{Result, from_json, require};
use crate::files;
use crate::request::array::{Array, Arrays};
use crate::request::header::{FORMAT, Header};
use crate::request::message::Message;
use crate::request::raw::RawRequest;
use crate::request::tensor_names::LATENT_MASK;

/// The samples of a rollout, with all that is needed to score them again.
///
/// Its tensors always agree with each other and with its request: a file in which they do not is
/// refused when it is read.
#[derive(Clone, Debug, PartialEq)]
pub struct Trajectory {
    pub(crate) header: Header,
    pub(crate) tensors: Arrays,
}

impl Trajectory {
    /// Completes `tensors` with those that follow from the request.
    pub(crate) fn assemble(header: Header, mut tensors: Arrays) -> Result<Self> {
        tensors.extend(validate::derived_tensors(&header.request));
        validate::check(&header, &tensors).map(|()| Self { header, tensors })
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        Self::from_message(Message::parse(bytes)?)
    }

    pub(crate) fn from_message(Message { json, tensors }: Message) -> Result<Self> {
        let has_request = json.get("request").is_some();
        require!(has_request, "a tensor message, but not a trajectory: it has no `request`");
        let format = &json["format"];
        require!(
            *format == FORMAT,
            "trajectory format {format} is unknown; this rollflow reads format {FORMAT}"
        );
        let header = from_json(json)?;
        validate::check(&header, &tensors).map(|()| Self { header, tensors })
    }

    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        Self::from_bytes(&files::read(path)?).map_err(|error| error.within(path.display()))
    }

    /// Writes the file whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        Message::save(&self.header, &self.tensors, path.as_ref())
    }

    pub fn write(&self, mut writer: impl Write) -> io::Result<()> {
        Message::write(&self.header, &self.tensors, &mut writer)
    }

    /// The number of samples.
    pub fn rows(&self) -> usize {
        self.header.request.sample_seeds().len()
    }

    pub fn tensor(&self, name: &str) -> Option<&Array> {
        self.tensors.get(name)
    }

    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Array)> {
        self.tensors.iter().map(|(name, array)| (name.as_str(), array))
    }

    /// The JSON that is stored beside the tensors.
    pub fn json(&self) -> String {
        serde_json::to_string(&self.header).expect("a header has only string keys")
    }

    /// The request with its defaults filled in, and with the stored conditions and images. It makes
    /// this trajectory again, once any noise tensors that came with it are added again.
    pub fn request(&self) -> RawRequest {
        let mut tensors = self.tensors.clone();
        tensors.retain(|name, _| Axis::of(name) == Some(Axis::Prompts) && name != LATENT_MASK);
        RawRequest { tensors, ..self.header.request.clone().into() }
    }

    pub(crate) fn required(&self, name: &str) -> Result<&Array> {
        validate::required(&self.tensors, name)
    }

    /// Each sample's token ids, in a language model's trajectory.
    pub(crate) fn completion_tokens(&self) -> Result<Vec<Vec<u32>>> {
        let rows = unpadded(self.required("tokens")?, self.required("log_probs")?);
        Ok(rows.iter().map(|row| row.iter().map(|scored| scored.token).collect()).collect())
    }
}
