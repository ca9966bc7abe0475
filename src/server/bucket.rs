//! The ways in which weights reach `/update_weights_from_tensor`.

use std::path::Path;

use base64::Engine as _;
use base64::engine::general_purpose::STANDARD;
use rollflow_kernels::SharedRange;
use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use super::commit::{Version, is_pickle, pickle_refusal};
use super::transaction::Update;
use super::{App, body};
use crate::checkpoint::{Bytes, Listing, Tensors};
use crate::error::{Result, from_json, invalid, require};
use crate::memory;
use crate::rollout::Message;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct BucketFields {
    /// Where each tensor lies in a flat bucket.
    #[serde(alias = "metadata")]
    manifest: Option<Vec<Listing>>,
    /// The name of a POSIX shared memory object, which holds a bucket or a safetensors document.
    shared_memory: Option<String>,
    cuda_ipc: Option<CudaIpc>,
    /// The components that may change. The name of a single one may be left out of the tensors'.
    target_modules: Option<Vec<String>>,
    weight_version: Option<Version>,
    abort_all_requests: Option<bool>,
    /// Caches are always cleared.
    #[serde(rename = "flush_cache")]
    _flush_cache: Option<bool>,
    load_format: Option<LoadFormat>,
}

#[derive(Deserialize, PartialEq, ToSchema)]
#[serde(rename_all = "snake_case")]
enum LoadFormat {
    Direct,
    FlattenedBucket,
}

/// A bucket on the engine's GPU, in another process.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct CudaIpc {
    /// The 64 bytes from `cuIpcGetMemHandle`, in base64.
    handle: String,
    /// Where the bucket starts in that allocation.
    #[serde(default)]
    offset: usize,
    bytes: usize,
}

pub struct Bucket {
    fields: BucketFields,
    message: Option<Tensors<'static>>,
}

impl Bucket {
    pub fn parse(body: Vec<u8>) -> Result<Self> {
        let (message, json): (_, Value) = match () {
            () if is_pickle(&body) => return Err(pickle_refusal()),
            () if Message::starts(&body) => {
                Tensors::message(body.into()).map(|(own, json)| (Some(own), json))?
            }
            () => (None, body::fields(&body)?),
        };
        if json.get("serialized_named_tensors").is_some() {
            return Err(pickle_refusal().within("serialized_named_tensors"));
        }
        let fields: BucketFields = from_json(json)?;
        let origins =
            [message.is_some(), fields.shared_memory.is_some(), fields.cuda_ipc.is_some()];
        require!(
            origins.into_iter().filter(|&is_given| is_given).count() == 1,
            "an update is a tensor message, or JSON with either shared_memory or cuda_ipc"
        );
        let is_flat =
            fields.load_format == Some(LoadFormat::FlattenedBucket) || fields.cuda_ipc.is_some();
        require!(!is_flat || fields.manifest.is_some(), "a flattened bucket needs a manifest");
        Ok(Self { fields, message })
    }

    pub async fn stage(self, app: &App) -> Result<Update> {
        let BucketFields { manifest, shared_memory, cuda_ipc, target_modules, .. } = self.fields;
        let from_gpu = match cuda_ipc {
            Some(ipc) => Some(app.service()?.read_shared(ipc.range()?).await?),
            None => None,
        };
        let staged = app.stage(move |stager| {
            let (name, bytes) = match (self.message, shared_memory) {
                (Some(message), _) => {
                    let tensors = match manifest {
                        Some(manifest) => message.unflatten(manifest)?,
                        None => message,
                    };
                    return stager.weights(&tensors, target_modules.as_deref());
                }
                (None, Some(name)) => (format!("shared memory {name}"), open_shared(&name)?),
                (None, None) => {
                    ("the bucket".to_owned(), Bytes::Memory(from_gpu.unwrap_or_default().into()))
                }
            };
            let tensors = match manifest {
                Some(manifest) => Tensors::bucket(name, bytes, manifest)?,
                None => Tensors::parse(name, bytes)?,
            };
            stager.weights(&tensors, target_modules.as_deref())
        });
        let version = self.fields.weight_version.map(String::from);
        Ok(Update {
            staged: staged.await?,
            version,
            aborts: self.fields.abort_all_requests == Some(true),
        })
    }
}

impl CudaIpc {
    fn range(&self) -> Result<SharedRange> {
        let handle = STANDARD.decode(&self.handle).ok().and_then(|bytes| bytes.try_into().ok());
        let handle =
            handle.ok_or_else(|| invalid!("cuda_ipc.handle: it must be 64 bytes in base64"))?;
        memory::require(2.0 * self.bytes as f64, "the bucket", "send smaller ones")?;
        Ok(SharedRange { handle, bytes: self.offset..self.offset.saturating_add(self.bytes) })
    }
}

/// Linux keeps these as files, which can be read without the risks of a mapping.
fn open_shared(name: &str) -> Result<Bytes<'static>> {
    let name = name.strip_prefix('/').unwrap_or(name);
    let is_plain = Path::new(name).file_name() == Some(name.as_ref()) && !name.contains('\0');
    require!(is_plain, "shared_memory: it is an object's name, not a path");
    Bytes::open(&Path::new("/dev/shm").join(name))
}
