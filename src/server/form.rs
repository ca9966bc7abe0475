//! Bodies that carry images: a multipart form, or JSON with `data:` URLs. A file's name is never
//! read, and no URL is ever fetched.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::Bytes;
use axum::extract::{FromRequest, Request};
use axum::http::header;
use base64::prelude::{BASE64_STANDARD, Engine as _};
use futures_util::stream;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;

use super::body::{self, BodyKind, Upload};
use super::{App, Failure, Scope, check_field};
use crate::error::{Error, Result, invalid};
use crate::media::{MaskConvention, decode_image, decoding_bytes, read_mask};
use crate::memory::within_limit;
use crate::request::json::typed;
use crate::request::{self, IMAGES, InputFiles, RawRequest};

/// What OpenAI, SGLang and vLLM-Omni call an image.
const IMAGE_FIELDS: [&str; 8] = [
    "image",
    "image_path",
    "images",
    "url",
    "input_reference",
    "reference_url",
    "image_reference",
    "reference_image",
];

/// OpenAI's mask, and SGLang's and vLLM-Omni's.
const MASK_FIELDS: [(&str, MaskConvention); 2] =
    [("mask", MaskConvention::Transparent), ("mask_image", MaskConvention::White)];

fn file_fields() -> impl Iterator<Item = &'static str> {
    IMAGE_FIELDS.into_iter().chain(MASK_FIELDS.map(|(name, _)| name))
}

fn mask_convention(field: &str) -> Option<MaskConvention> {
    MASK_FIELDS.iter().find(|(name, _)| *name == field).map(|(_, convention)| *convention)
}

/// A form has only text. These fields stay text whatever they look like; others are read as JSON.
const TEXT_FIELDS: [&str; 6] = ["prompt", "negative_prompt", "model", "rid", "user", "size"];

/// Resizing goes through a row of floats for each row of the result.
const RESIZING_BYTES_PER_PIXEL: f64 = 32.0;

const MAX_PARTS: usize = 256;
const MAX_JSON_BYTES: usize = 96 << 20;

pub struct ImageForm<T> {
    pub fields: T,
    /// Each file with its field's name. None is decoded yet.
    pub files: Vec<(String, Bytes)>,
    pub permit: Option<OwnedSemaphorePermit>,
}

impl<T: DeserializeOwned + Send + 'static> FromRequest<Arc<App>> for ImageForm<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _: &Arc<App>) -> Result<Self, Failure> {
        let scope = Scope::of(request.extensions())?;
        let kind = request.headers().get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok());
        let boundary = kind.and_then(|kind| multer::parse_boundary(kind).ok());
        let upload = body::read(request, BodyKind::Images).await?;
        let scratch_bytes = 2.0 * upload.bytes.len() as f64;
        scope.compute(scratch_bytes, move |scope| Self::parse(scope, upload, boundary)).await
    }
}

impl<T: DeserializeOwned> ImageForm<T> {
    fn parse(scope: &Scope, upload: Upload, boundary: Option<String>) -> Result<Self, Failure> {
        let Upload { bytes, permit } = upload;
        let (mut json, mut files) = match boundary {
            Some(boundary) => {
                Handle::current().block_on(parse_multipart(scope, bytes.into(), boundary))?
            }
            None if bytes.len() > MAX_JSON_BYTES => {
                return Err(invalid!("send images this large as multipart/form-data").into());
            }
            None => {
                (body::reserve_json(scope, &bytes).and_then(|()| body::fields(&bytes))?, Vec::new())
            }
        };
        for name in file_fields() {
            let listed = match json.shift_remove(name).unwrap_or_default() {
                Value::Array(listed) => listed,
                nothing if super::routes::asks_for_nothing(&nothing) => Vec::new(),
                item => vec![item],
            };
            for item in listed.iter().take(IMAGES.len() + 1) {
                let file = decode_data_url(name, item.get("image_url").unwrap_or(item))?;
                files.push((name.to_owned(), file));
            }
        }
        Ok(Self { fields: typed(json.into())?, files, permit })
    }
}

fn decode_data_url(field: &str, url: &Value) -> Result<Bytes, Failure> {
    let data = url.as_str().and_then(|url| url.strip_prefix("data:")?.split_once(";base64,"));
    let why = "must be an uploaded file or a base64 data: URL; this server fetches no URL";
    let (_, text) = data.ok_or_else(|| Failure::of_field(field, why))?;
    let invalid = |error| Failure::of_field(field, format!("is not whole base64: {error}"));
    BASE64_STANDARD.decode(text).map(Bytes::from).map_err(invalid)
}

async fn parse_multipart(
    scope: &Scope,
    body: Bytes,
    boundary: String,
) -> Result<(Map<String, Value>, Vec<(String, Bytes)>), Failure> {
    let unreadable = |error| invalid!("the form cannot be read: {error}");
    let mut form = multer::Multipart::new(stream::iter([Ok::<_, Infallible>(body)]), boundary);
    let mut json = Map::new();
    let mut files = Vec::new();
    for _ in 0..MAX_PARTS {
        let Some(part) = form.next_field().await.map_err(unreadable)? else {
            return Ok((json, files));
        };
        let full_name = part.name().unwrap_or_default().to_owned();
        let is_file = part.file_name().is_some();
        let (name, brackets) = full_name.split_at(full_name.find('[').unwrap_or(full_name.len()));
        let name = name.to_owned();
        let bytes = part.bytes().await.map_err(unreadable)?;
        if file_fields().any(|field| field == name) {
            let file = match std::str::from_utf8(&bytes) {
                Ok(url) if !is_file => decode_data_url(&name, &url.into())?,
                _ => bytes,
            };
            files.push((name, file));
            continue;
        }
        let text = str::from_utf8(&bytes).ok().filter(|_| !is_file);
        let text = text.ok_or_else(|| Failure::of_field(&name, "is not supported as a file"))?;
        body::reserve_json(scope, &bytes)?;
        let is_text = TEXT_FIELDS.contains(&name.as_str()) || brackets.ends_with("[name]");
        let value = match text {
            _ if is_text => text.into(),
            "True" | "False" => (text == "True").into(),
            _ => serde_json::from_str(text).unwrap_or_else(|_| text.into()),
        };
        nest(json.entry(&name).or_insert(Value::Null), brackets, value)
            .ok_or_else(|| Failure::of_field(&name, "is given twice, or nested too deeply"))?;
    }
    Err(invalid!("the form has more than {MAX_PARTS} parts").into())
}

/// OpenAI's clients write what is in a list as `seed[]`, and what is in an object as `lora[name]`.
fn nest(target: &mut Value, brackets: &str, value: Value) -> Option<()> {
    let (is_listed, rest) =
        brackets.strip_prefix("[]").map_or((false, brackets), |rest| (true, rest));
    let key = rest.strip_prefix('[').and_then(|inner| inner.strip_suffix(']'));
    if target.is_null() && !brackets.is_empty() {
        *target = if is_listed { Value::Array(Vec::new()) } else { Map::new().into() };
    }
    match (target, key) {
        (Value::Array(items), None) if is_listed && rest.is_empty() => items.push(value),
        (Value::Array(items), Some(key)) if is_listed => {
            if items.last().is_none_or(|last| last.get(key).is_some()) {
                items.push(Value::Null);
            }
            return nest(items.last_mut()?, rest, value);
        }
        (Value::Object(fields), Some(key)) if !is_listed && !fields.contains_key(key) => {
            drop(fields.insert(key.to_owned(), value))
        }
        (target @ Value::Null, None) => *target = value,
        _ => return None,
    }
    Some(())
}

/// Names the field at fault, both in the message and as its `param`.
pub fn in_field(field: &str) -> impl Fn(Error) -> Error {
    move |error| error.within(field).for_field(field)
}

/// Decodes the files and fits them to the request, off the engine's thread.
pub async fn attach_images(
    scope: &Scope,
    mut request: RawRequest,
    files: Vec<(String, Bytes)>,
) -> Result<RawRequest, Failure> {
    if files.is_empty() {
        return Ok(request);
    }
    let app = &scope.app;
    let fields = &request.fields;
    let pipeline = app.pipeline()?.clone();
    let (masks, images): (Vec<_>, Vec<_>) =
        files.iter().map(|(name, _)| name).partition(|name| mask_convention(name).is_some());
    let Some(image_field) = images.first() else {
        return Err(Failure::of_field("image", "is required with a mask"));
    };
    let allowed = pipeline.check_image_count(images.len());
    allowed.map_err(|error| Failure::from(error).for_field(image_field))?;
    check_field("mask", masks.len() < 2, "must be one file, as either mask or mask_image")?;
    let pixels = fields.width.unwrap_or(pipeline.defaults.width) as f64
        * fields.height.unwrap_or(pipeline.defaults.height) as f64;
    within_limit("pixels in a frame", pixels, "max_pixels", app.options.max_pixels as f64)
        .map_err(|error| error.for_field("width"))?;
    // An image under a mask is resized to this.
    let resized = (fields.reference_resolution.unwrap_or(0) as f64).powi(2);
    within_limit(
        "pixels in a resized reference",
        resized,
        "max_pixels",
        app.options.max_pixels as f64,
    )
    .map_err(|error| error.for_field("reference_resolution"))?;
    // A small file can decode to a gigabyte, so its header is read first.
    let headers = files.clone();
    let decoded = scope.compute(0.0, move |_| {
        let sizes = headers.iter().map(|(name, file)| decoding_bytes(file).map_err(in_field(name)));
        sizes.sum::<Result<u64>>()
    });
    // The cropped copy and its first resizing pass take as much again.
    let scratch = 2.0 * decoded.await? as f64 + RESIZING_BYTES_PER_PIXEL * pixels.max(resized);
    let decode = move |scope: &Scope| {
        let mut decoded = InputFiles::default();
        for (name, file) in &files {
            let image = decode_image(file).map_err(in_field(name))?;
            match mask_convention(name) {
                Some(convention) => {
                    decoded.mask = Some(read_mask(image, convention).map_err(in_field(name))?)
                }
                None => decoded.images.push(image),
            }
        }
        request::attach_images(&mut request, &pipeline, decoded)?;
        let bytes = request.tensors.values().map(|array| array.bytes().len() as f64).sum();
        scope.reserve(bytes).map(|()| request)
    };
    scope.compute(scratch, decode).await
}
