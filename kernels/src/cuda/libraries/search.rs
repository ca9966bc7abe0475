//! Where NVIDIA's libraries may be.

use std::env;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

/// In the order of preference. The empty path stands for wherever the system's loader looks.
///
/// Wheels come before the system, as they do for PyTorch, so that a trainer and its engine use the
/// same libraries.
pub(super) fn folders() -> &'static [PathBuf] {
    static FOLDERS: OnceLock<Vec<PathBuf>> = OnceLock::new();
    FOLDERS.get_or_init(|| {
        let toolkits =
            listed("CUDA_HOME").chain(listed("CUDA_PATH")).chain(["/usr/local/cuda".into()]);
        listed("LD_LIBRARY_PATH")
            .chain(site_packages().iter().flat_map(|folder| wheels(folder)))
            .chain([PathBuf::new()])
            .chain(listed("CONDA_PREFIX").map(|prefix| prefix.join("lib")))
            .chain(toolkits.map(|toolkit| toolkit.join("lib64")))
            .collect()
    })
}

/// Relative entries are left out, so that no library is loaded from the working directory.
fn listed(variable: &str) -> impl Iterator<Item = PathBuf> + use<> {
    let list = env::var_os(variable).unwrap_or_default();
    env::split_paths(&list).filter(|path| path.is_absolute()).collect::<Vec<_>>().into_iter()
}

/// The `site-packages` of the Python that this program was installed into, then of the user's others.
fn site_packages() -> Vec<PathBuf> {
    let program_folder = env::current_exe().ok().and_then(|path| Some(path.parent()?.to_owned()));
    let prefix_of = |bin: PathBuf| Some(bin.parent()?.to_owned());
    let prefixes = (program_folder.and_then(prefix_of).into_iter())
        .chain(listed("VIRTUAL_ENV"))
        .chain(listed("CONDA_PREFIX"))
        .chain(listed("PATH").filter_map(prefix_of))
        .chain(listed("HOME").map(|home| home.join(".local")));
    let pythons = prefixes.flat_map(|prefix| children(&prefix.join("lib"), "python3"));
    let folders =
        pythons.flat_map(|python| ["site-packages", "dist-packages"].map(|name| python.join(name)));
    listed("PYTHONPATH").chain(folders).collect()
}

/// CUDA 13's wheels share `nvidia/cu13/lib`, and CUDA 12's each have `nvidia/NAME/lib`.
fn wheels(site_packages: &Path) -> Vec<PathBuf> {
    let mut packages = children(&site_packages.join("nvidia"), "");
    packages.sort_by_key(|package| !package.ends_with("cu13"));
    packages.into_iter().map(|package| package.join("lib")).collect()
}

fn children(folder: &Path, prefix: &str) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    let named = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(prefix));
    let mut paths: Vec<PathBuf> = named.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}
