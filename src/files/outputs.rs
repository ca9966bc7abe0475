//! Writing files atomically.
//!
//! A file has no name while it is written, so nothing is left however the process ends.

use std::ffi::CString;
use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use super::signals::with_signals_deferred;
use super::{is_stream, max_open_files};
use crate::error::{Error, Result, require};

/// Starts the name that a file has for a moment, if it cannot be given its own at once.
pub const HIDDEN_PREFIX: &str = ".rollflow-";

/// Files that appear under their names once all of them have been written, or in batches if there
/// are more than can be kept open.
#[derive(Default)]
pub struct Outputs {
    staged: Vec<Staged>,
    /// Published files that replaced nothing. They are removed again unless `commit` succeeds.
    created: Vec<PathBuf>,
}

struct Staged {
    file: File,
    target: PathBuf,
}

impl Outputs {
    /// Fails now if `path` could not be written later, so that no work is lost to a typing error.
    pub fn check(path: &Path) -> Result<()> {
        require!(path != "-", "an output is a file name; standard output is /dev/stdout");
        require!(!path.is_dir(), "{} is a folder; give a file name", path.display());
        if is_stream(path) { Ok(()) } else { Staged::create(path).map(drop) }
    }

    /// [`check`](Self::check)s each output, and that none would replace an input or another output.
    pub fn check_distinct(outputs: &[&Path], inputs: &[Option<&Path>]) -> Result<()> {
        let mut taken: Vec<PathBuf> = inputs.iter().flatten().map(|path| resolve(path)).collect();
        for &output in outputs {
            Self::check(output)?;
            if !is_stream(output) {
                let is_new = !taken.contains(&resolve(output));
                require!(is_new, "{} is named twice; choose another output file", output.display());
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
        let failure = |error| Error::io("write", path, &error);
        if is_stream(path) {
            return File::create(path).and_then(|stream| write(&stream)).map_err(failure);
        }
        // A file stays open until it has its name, and the rest of the program needs descriptors.
        if self.staged.len() >= max_open_files() / 4 {
            self.publish()?;
        }
        let staged = Staged::create(path)?;
        write(&staged.file).and_then(|()| staged.file.sync_all()).map_err(failure)?;
        self.staged.push(staged);
        Ok(())
    }

    pub fn commit(mut self) -> Result<()> {
        self.publish().map(|()| self.created.clear())
    }

    fn publish(&mut self) -> Result<()> {
        for Staged { file, target } in self.staged.drain(..) {
            let is_new = !target.exists();
            link_into_place(file, &target).map_err(|error| Error::io("write", &target, &error))?;
            self.created.extend(is_new.then_some(target));
        }
        Ok(())
    }
}

impl Drop for Outputs {
    fn drop(&mut self) {
        for path in &self.created {
            fs::remove_file(path).ok();
        }
    }
}

impl Staged {
    /// An unnamed file in the folder that `path` leads to.
    fn create(path: &Path) -> Result<Self> {
        let names_a_file = path.file_name().is_some() && !path.to_string_lossy().ends_with('/');
        require!(names_a_file, "{} is not a file name", path.display());
        let target = resolve(path);
        // Without `O_TMPFILE`, the file has a name for a moment.
        let file = with_signals_deferred(|| tempfile::tempfile_in(target.with_file_name("")));
        let file = file.map_err(|error| Error::io("write", path, &error))?;
        match fs::metadata(&target) {
            Err(error) if error.kind() == io::ErrorKind::InvalidFilename => {
                Err(Error::io("write", path, &error))
            }
            _ => Ok(Self { file, target }),
        }
    }
}

/// The file gets the permissions of the one that it replaces, or those of any new file.
fn link_into_place(mut file: File, target: &Path) -> io::Result<()> {
    if link(&file, target).is_ok() {
        return Ok(());
    }
    // Only a rename replaces a file in one step, and that needs a hidden name to start from.
    let mut hidden = tempfile::Builder::new();
    hidden.prefix(HIDDEN_PREFIX);
    let folder = target.with_file_name("");
    let keep_permissions = |file: &File| {
        fs::metadata(target).map_or(Ok(()), |old| file.set_permissions(old.permissions()))
    };
    with_signals_deferred(|| {
        keep_permissions(&file)?;
        if let Ok(linked) = hidden.make_in(&folder, |name| link(&file, name)) {
            return Ok(linked.into_temp_path().persist(target)?);
        }
        // macOS, NFS and others cannot link an unnamed file.
        let mut copy = hidden.make_in(&folder, |name| File::create_new(name))?;
        keep_permissions(copy.as_file())?;
        file.rewind()?;
        io::copy(&mut file, copy.as_file_mut())?;
        copy.as_file().sync_all()?;
        Ok(copy.into_temp_path().persist(target)?)
    })
}

fn link(file: &File, name: &Path) -> io::Result<()> {
    let from = CString::new(format!("/proc/self/fd/{}", file.as_raw_fd()))?;
    let to = CString::new(name.as_os_str().as_bytes())?;
    let here = libc::AT_FDCWD;
    // SAFETY: both paths end in a zero, and outlive the call.
    let status =
        unsafe { libc::linkat(here, from.as_ptr(), here, to.as_ptr(), libc::AT_SYMLINK_FOLLOW) };
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_leaves_the_folder_as_it_was() {
        let folder = tempfile::tempdir().unwrap();
        let [old, new] = ["old", "new"].map(|name| folder.path().join(name));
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
        let [link, file] = ["link", "file"].map(|name| folder.path().join(name));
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
    fn a_file_has_no_name_until_it_is_committed_and_then_the_usual_permissions() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("new");
        let mut outputs = Outputs::default();
        outputs.add(&path, |file| file.write_all(b"whole")).unwrap();
        if cfg!(target_os = "linux") {
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
        }
        outputs.commit().unwrap();
        let usual = File::create(folder.path().join("usual")).unwrap().metadata().unwrap();
        assert_eq!(fs::metadata(&path).unwrap().permissions(), usual.permissions());
    }

    #[test]
    fn a_file_that_cannot_be_linked_is_copied() {
        let folder = tempfile::tempdir().unwrap();
        let target = folder.path().join("target");
        for text in ["first", "second"] {
            let mut unlinked = tempfile::NamedTempFile::new_in(&folder).unwrap().into_file();
            unlinked.write_all(text.as_bytes()).unwrap();
            link_into_place(unlinked, &target).unwrap();
            assert_eq!(fs::read_to_string(&target).unwrap(), text);
            assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
        }
    }
}
