//! Reading files as people save them, and writing them whole or not at all.

use std::fs::{self, File};
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use encoding_rs::{Encoding, UTF_8, UTF_16BE, UTF_16LE};
use tempfile::NamedTempFile;

use crate::error::{Error, Result, invalid, require};
use crate::memory;

/// Reads a whole file, which may be a pipe.
pub fn read(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path).map_err(|error| Error::io("read", path, &error))?;
    read_all(file, path)
}

/// Reads to the end, unless that is more than could be parsed in the memory that is left.
pub fn read_all(mut source: impl Read, name: &Path) -> Result<Vec<u8>> {
    const PIECE: u64 = 1 << 28;
    let mut bytes = Vec::new();
    loop {
        let read = source.by_ref().take(PIECE).read_to_end(&mut bytes);
        if read.map_err(|error| Error::io("read", name, &error))? < PIECE as usize {
            return Ok(bytes);
        }
        let what = format!("reading {}", name.display());
        memory::require(bytes.len() as f64, &what, "use a smaller file")?;
    }
}

/// Decodes UTF-8 or UTF-16, with or without a byte-order mark.
pub fn decode_text(bytes: &[u8]) -> Result<String> {
    let (encoding, mark) = Encoding::for_bom(bytes).unwrap_or_else(|| {
        // Many zero bytes are the high halves of UTF-16; a few are strays in something else.
        let zeros =
            |parity| bytes.iter().skip(parity).step_by(2).filter(|&&byte| byte == 0).count();
        match (zeros(0), zeros(1)) {
            (even, odd) if even.abs_diff(odd) <= bytes.len() / 8 => (UTF_8, 0),
            (even, odd) if even > odd => (UTF_16BE, 0),
            _ => (UTF_16LE, 0),
        }
    });
    let (text, malformed) = encoding.decode_without_bom_handling(&bytes[mark..]);
    if let Some(at) = text.find(|c| c == '\0' || (malformed && c == char::REPLACEMENT_CHARACTER)) {
        let line = text[..at].matches('\n').count() + 1;
        return Err(invalid!("line {line} is not UTF-8 or UTF-16 text; save the file as UTF-8"));
    }
    Ok(text.into_owned())
}

pub fn parse_json(text: &str) -> Result<serde_json::Value> {
    serde_json::from_str(text).map_err(|error| invalid!("not valid JSON: {error}"))
}

/// Files that appear under their names only once all of them have been written.
#[derive(Default)]
pub struct Outputs {
    staged: Vec<(tempfile::TempPath, PathBuf)>,
}

impl Outputs {
    /// Fails now if `path` could not be written later, so that no work is lost to a typing error.
    pub fn check(path: &Path) -> Result<()> {
        require!(path != "-", "an output is a file name; standard output is /dev/stdout");
        require!(!path.is_dir(), "{} is a folder; give a file name", path.display());
        if is_stream(path) { Ok(()) } else { sibling(path).map(drop) }
    }

    /// [`check`](Self::check)s each output, and that none would replace an input or another output.
    pub fn check_distinct(outputs: &[&Path], inputs: &[Option<&Path>]) -> Result<()> {
        let mut taken: Vec<PathBuf> = inputs.iter().flatten().map(|path| resolve(path)).collect();
        for &output in outputs {
            Self::check(output)?;
            if !is_stream(output) {
                require!(
                    !taken.contains(&resolve(output)),
                    "{} is named twice; choose another output file",
                    output.display()
                );
                taken.push(resolve(output));
            }
        }
        Ok(())
    }

    pub fn add(
        &mut self,
        path: &Path,
        fill: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<()> {
        let write = |file: &File| {
            let mut writer = BufWriter::new(file);
            fill(&mut writer)?;
            writer.flush()
        };
        let written = if is_stream(path) {
            File::create(path).and_then(|stream| write(&stream))
        } else {
            let (file, target) = sibling(path)?;
            let written = write(file.as_file()).and_then(|()| file.as_file().sync_all());
            self.staged.push((file.into_temp_path(), target));
            written
        };
        written.map_err(|error| Error::io("write", path, &error))
    }

    pub fn commit(self) -> Result<()> {
        self.staged.into_iter().try_for_each(|(file, path)| {
            file.persist(&path).map_err(|failure| Error::io("write", &path, &failure.error))
        })
    }
}

/// A device or a pipe, which must be written to and never replaced.
pub fn is_stream(path: &Path) -> bool {
    fs::metadata(path).is_ok_and(|metadata| !metadata.is_file())
}

/// Where `path` leads, through any links, whether or not a file is there yet.
fn resolve(path: &Path) -> PathBuf {
    fs::canonicalize(path).unwrap_or_else(|_| {
        let path = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
        let path = fs::read_link(&path).map_or(path.clone(), |link| path.with_file_name(link));
        let folder = path.parent().and_then(|folder| fs::canonicalize(folder).ok());
        folder.zip(path.file_name()).map_or(path.clone(), |(folder, name)| folder.join(name))
    })
}

/// A temporary file beside where `path` leads, and that final place.
fn sibling(path: &Path) -> Result<(NamedTempFile, PathBuf)> {
    let names_a_file = path.file_name().is_some() && !path.to_string_lossy().ends_with('/');
    require!(names_a_file, "{} is not a file name", path.display());
    let target = resolve(path);
    // It has the permissions of the file that it replaces, or of any new file.
    let create = |temporary: &Path| {
        let file = File::create_new(temporary)?;
        fs::metadata(&target).map_or(Ok(()), |old| file.set_permissions(old.permissions()))?;
        Ok(file)
    };
    let file =
        tempfile::Builder::new().prefix(".rollflow-").make_in(target.with_file_name(""), create);
    Ok((file.map_err(|error| Error::io("write", path, &error))?, target))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_folder_as_it_was() {
        let folder = tempfile::tempdir().unwrap();
        let (old, new) = (folder.path().join("old"), folder.path().join("new"));
        fs::write(&old, "before").unwrap();
        let mut outputs = Outputs::default();
        outputs.add(&new, |file| file.write_all(b"whole")).unwrap();
        let full =
            outputs.add(&old, |file| file.write_all(b"half").and(Err(io::Error::other("full"))));
        assert!(full.is_err());
        drop(outputs);
        assert_eq!(fs::read_to_string(&old).unwrap(), "before");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
    }

    #[test]
    fn a_file_is_written_through_its_link_and_keeps_its_permissions() {
        use std::os::unix::fs::{PermissionsExt, symlink};
        let folder = tempfile::tempdir().unwrap();
        let (link, file) = (folder.path().join("link"), folder.path().join("file"));
        let write = |text: &str| {
            let mut outputs = Outputs::default();
            outputs.add(&link, |file| file.write_all(text.as_bytes())).unwrap();
            outputs.commit().unwrap();
        };
        symlink("file", &link).unwrap();
        assert!(Outputs::check_distinct(&[&link, &file], &[]).is_err());
        write("first");
        fs::set_permissions(&file, fs::Permissions::from_mode(0o600)).unwrap();
        write("second");
        assert_eq!(fs::read_to_string(&file).unwrap(), "second");
        assert_eq!(fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o600);
    }

    #[test]
    fn text_is_decoded_or_refused_by_line() {
        let text = "é 猫\r\nb";
        for mark in ["", "\u{feff}"] {
            let marked = format!("{mark}{text}");
            let little: Vec<u8> = marked.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<u8> = marked.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [marked.as_bytes(), &little, &big] {
                assert_eq!(decode_text(bytes).unwrap(), text);
            }
        }
        assert!(decode_text(b"a\ncaf\xe9").unwrap_err().to_string().starts_with("line 2"));
        assert!(decode_text(b"a red circle\0\nb\n").unwrap_err().to_string().starts_with("line 1"));
    }
}
