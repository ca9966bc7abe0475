//! One prompt or a batch of them, as text or as token ids.

use std::fmt;

use serde::de::{self, Deserialize, Deserializer, SeqAccess, Visitor};
use utoipa::ToSchema;

use crate::request::TextBytes;

#[derive(ToSchema)]
#[serde(untagged)]
pub enum Prompt {
    Text(String),
    Ids(Vec<u32>),
}

/// Read by hand, since serde's untagged enums first copy a list at eight times its size.
#[derive(ToSchema)]
#[serde(untagged)]
pub enum Prompts {
    Batch(Vec<Prompt>),
    One(Prompt),
}

impl Prompts {
    pub fn is_batch(&self) -> bool {
        matches!(self, Self::Batch(_))
    }

    pub fn as_slice(&self) -> &[Prompt] {
        match self {
            Self::Batch(prompts) => prompts,
            Self::One(prompt) => std::slice::from_ref(prompt),
        }
    }

    pub fn into_vec(self) -> Vec<Prompt> {
        match self {
            Self::Batch(prompts) => prompts,
            Self::One(prompt) => vec![prompt],
        }
    }

    pub fn text_bytes(&self) -> TextBytes {
        TextBytes::of(self.as_slice().iter().filter_map(Prompt::text).map(str::len))
    }
}

impl Prompt {
    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn ids(&self) -> Option<&[u32]> {
        if let Self::Ids(ids) = self { Some(ids) } else { None }
    }
}

/// A value at any depth.
enum Element {
    Id(u32),
    Prompts(Prompts),
}

const EXPECTED: &str = "text or a list of token ids (from 0), or a list of either";

struct ElementVisitor;

impl<'de> Visitor<'de> for ElementVisitor {
    type Value = Element;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(EXPECTED)
    }

    fn visit_u64<E: de::Error>(self, id: u64) -> Result<Element, E> {
        let too_large = |_| E::invalid_value(de::Unexpected::Unsigned(id), &self);
        id.try_into().map(Element::Id).map_err(too_large)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Element, E> {
        Ok(Element::Prompts(Prompts::One(Prompt::Text(text.to_owned()))))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut elements: A) -> Result<Element, A::Error> {
        let mut ids = Vec::new();
        let mut batch = Vec::new();
        while let Some(element) = elements.next_element()? {
            match element {
                Element::Id(id) if batch.is_empty() => ids.push(id),
                Element::Prompts(Prompts::One(prompt)) if ids.is_empty() => batch.push(prompt),
                Element::Prompts(Prompts::Batch(inner)) if ids.is_empty() && inner.is_empty() => {
                    batch.push(Prompt::Ids(Vec::new()))
                }
                _ => return Err(de::Error::custom(format!("expected {EXPECTED}"))),
            }
        }
        let prompts =
            if ids.is_empty() { Prompts::Batch(batch) } else { Prompts::One(Prompt::Ids(ids)) };
        Ok(Element::Prompts(prompts))
    }
}

impl<'de> Deserialize<'de> for Element {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ElementVisitor)
    }
}

impl<'de> Deserialize<'de> for Prompts {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Element::deserialize(deserializer)? {
            Element::Prompts(prompts) => Ok(prompts),
            Element::Id(_) => Err(de::Error::custom(format!("expected {EXPECTED}"))),
        }
    }
}
