//! Compiled kernels, kept on disk so that only a host's first start waits for the compiler.

use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use candle_core::Result;
use sha2::{Digest, Sha256};

use super::libraries::Version;
use super::nvrtc::{Nvrtc, SOURCES, Target};

/// One for each release, model of GPU and version of NVRTC. Beyond this the oldest are deleted.
const MAX_FILES: usize = 16;

const CHECKSUM_BYTES: usize = 32;

/// The image that the driver loads.
pub(super) fn load_or_compile(nvrtc: &Nvrtc, capability: Version) -> Result<Vec<u8>> {
    let target = nvrtc.target(capability)?;
    if let Some(image) = image_path(nvrtc, target).as_deref().and_then(read) {
        return Ok(image);
    }
    tracing::info!(%capability, nvrtc = %nvrtc.version, "compiling the CUDA kernels for this GPU");
    let start = Instant::now();
    let image = nvrtc.compile(target)?.image;
    tracing::info!(seconds = start.elapsed().as_millis() as f64 / 1e3, "compiled the CUDA kernels");
    if let Err(error) = cache_kernels(nvrtc, target, &image) {
        let folder = cache_folder("kernels").unwrap_or_default();
        tracing::warn!(
            folder = %folder.display(),
            %error,
            "the kernels cannot be cached, so each start compiles them; let XDG_CACHE_HOME name a writable folder"
        );
    }
    Ok(image)
}

pub fn cache_kernels(nvrtc: &Nvrtc, target: Target, image: &[u8]) -> io::Result<()> {
    let path = image_path(nvrtc, target);
    write(&path.ok_or_else(|| io::Error::other("there is no home folder"))?, image)
}

fn image_path(nvrtc: &Nvrtc, target: Target) -> Option<PathBuf> {
    let key = Sha256::digest(format!("{} {:?} {SOURCES:?}", nvrtc.version, target.options()));
    Some(cache_folder("kernels")?.join(format!("{key:.32x}.bin")))
}

pub(super) fn cache_folder(name: &str) -> Option<PathBuf> {
    let named =
        std::env::var_os("XDG_CACHE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    let root = named.or_else(|| Some(std::env::home_dir()?.join(".cache")))?;
    Some(root.join("rollflow").join(name))
}

/// A file ends with its image's checksum, because the driver trusts an image's own lengths.
fn read(path: &Path) -> Option<Vec<u8>> {
    let mut image = std::fs::read(path).ok()?;
    let checksum = image.split_off(image.len().checked_sub(CHECKSUM_BYTES)?);
    (Sha256::digest(&image)[..] == checksum).then_some(image)
}

fn write(path: &Path, image: &[u8]) -> io::Result<()> {
    let folder = path.parent().ok_or(io::ErrorKind::InvalidInput)?;
    std::fs::create_dir_all(folder)?;
    let mut file = tempfile::NamedTempFile::new_in(folder)?;
    file.write_all(image)?;
    file.write_all(&Sha256::digest(image))?;
    file.persist(path)?;
    delete_oldest(folder)
}

pub(super) fn delete_oldest(folder: &Path) -> io::Result<()> {
    let entries = std::fs::read_dir(folder)?.flatten();
    let mut files: Vec<_> = entries
        .filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path())))
        .collect();
    files.sort();
    // Another process may be deleting the same ones.
    files.iter().rev().skip(MAX_FILES).for_each(|(_, old)| drop(std::fs::remove_file(old)));
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_file_is_not_loaded_and_the_folder_stays_small() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("kernels.bin");
        write(&path, b"an image").unwrap();
        assert_eq!(read(&path).unwrap(), b"an image");
        let whole = std::fs::read(&path).unwrap();
        for damaged in [&whole[..3], &whole[1..], &whole[..whole.len() - 1]] {
            std::fs::write(&path, damaged).unwrap();
            assert_eq!(read(&path), None);
        }
        for number in 0..2 * MAX_FILES {
            write(&folder.path().join(number.to_string()), b"another").unwrap();
        }
        assert_eq!(std::fs::read_dir(&folder).unwrap().count(), MAX_FILES);
    }
}
