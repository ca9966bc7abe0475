//! Imports point down: among the crate's modules in the order that `lib.rs` lists them, and within
//! the engine's four folders without a cycle.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;

const ENGINE_FOLDERS: [&str; 4] = ["engine", "executor", "runner", "request"];

static COMMENT: LazyLock<Regex> = LazyLock::new(|| Regex::new("//.*").unwrap());
static PATH: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"(?-u:\b)((?:crate|super)(?:::\w+)*)::(\w+|\*|\{[^;]*\})").unwrap()
});

/// Each module's source, by its path such as `engine::llm::sequence`. The root's path is empty.
type Sources = BTreeMap<String, String>;

fn read_sources(folder: &Path, module: &str, sources: &mut Sources) {
    for entry in folder.read_dir().unwrap() {
        let path = entry.unwrap().path();
        let child = match path.file_stem().unwrap().to_str().unwrap() {
            "tests" | "testing" | "main" => continue,
            "mod" | "lib" => module.to_owned(),
            name => format!("{module}::{name}").trim_start_matches(':').to_owned(),
        };
        if path.is_dir() {
            read_sources(&path, &child, sources);
        } else {
            sources.insert(child, std::fs::read_to_string(path).unwrap());
        }
    }
}

/// The full path of everything that a module names through `crate::` or `super::`, outside its tests.
fn imports(module: &str, source: &str) -> Vec<Vec<String>> {
    let source = source.split("#[cfg(test)]\nmod tests {").next().unwrap();
    let code = COMMENT.replace_all(source, "");
    let mut found = Vec::new();
    for captures in PATH.captures_iter(&code) {
        let mut prefix: Vec<String> = module.split("::").map(str::to_owned).collect();
        for segment in captures[1].split("::") {
            match segment {
                "crate" => prefix.clear(),
                "super" => drop(prefix.pop()),
                name => prefix.push(name.to_owned()),
            }
        }
        for item in captures[2].trim_matches(['{', '}']).split(',').map(str::trim) {
            let name = item.split([':', ' ']).next().unwrap();
            found.extend((!name.is_empty()).then(|| [&prefix[..], &[name.to_owned()]].concat()));
        }
    }
    found
}

/// Each top-level module's layer, and that of each name that the root exports from one.
fn layers(root: &str) -> BTreeMap<String, usize> {
    let [declaration, word] = [r"mod (\w+);", r"\w+"].map(|pattern| Regex::new(pattern).unwrap());
    let mut layers = BTreeMap::new();
    for (layer, block) in root.split("\n\n").enumerate() {
        for module in declaration.captures_iter(block) {
            layers.insert(module[1].to_owned(), layer);
        }
    }
    for export in Regex::new(r"pub use (\w+)::([^;]+);").unwrap().captures_iter(root) {
        // Another crate is below every module.
        let layer = layers.get(&export[1]).copied().unwrap_or(usize::MAX);
        for name in word.find_iter(&export[2]) {
            layers.insert(name.as_str().to_owned(), layer);
        }
    }
    layers
}

fn upward_imports(sources: &Sources) -> BTreeSet<String> {
    let layers = layers(&sources[""]);
    let mut upward = BTreeSet::new();
    let mut edges = BTreeSet::new();
    for (module, source) in sources.iter().filter(|(module, _)| !module.is_empty()) {
        let from: Vec<&str> = module.split("::").collect();
        for to in imports(module, source) {
            let shared = from.iter().zip(&to).take_while(|(from, to)| from == to).count();
            let is_up = match shared {
                0 => layers[&to[0]] < layers[from[0]],
                _ if shared == from.len() || !ENGINE_FOLDERS.contains(&from[0]) => false,
                _ => {
                    // Anything in a parent that is not a module belongs to the parent, which is above.
                    let sibling = to[..to.len().min(shared + 1)].join("::");
                    edges.insert((from[..=shared].join("::"), sibling.clone()));
                    !sources.contains_key(&sibling)
                }
            };
            upward.extend(is_up.then(|| format!("{module} -> {}", to.join("::"))));
        }
    }
    // Edges that start where none ends, or end where none starts, are on no cycle.
    while let Some(loose) = edges.iter().find(|(from, to)| {
        !edges.iter().any(|(_, end)| end == from) || !edges.iter().any(|(start, _)| start == to)
    }) {
        edges.remove(&loose.clone());
    }
    upward.extend(edges.into_iter().map(|(from, to)| format!("{from} -> {to}, in a cycle")));
    upward
}

#[test]
fn no_import_points_upward() {
    let mut sources = Sources::new();
    read_sources(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), "", &mut sources);
    assert_eq!(upward_imports(&sources), BTreeSet::new());

    for (module, import) in [
        ("runner::batch", "use crate::executor::Executor;"),
        ("request::raw", "use crate::{files, Engine};"),
        ("executor::wire", "use super::Executor;"),
        ("engine::scheduler", "use super::core::EngineCore;"),
        ("engine::llm::sequence", "use crate::engine::request::EngineRequest;"),
    ] {
        let mut planted = sources.clone();
        planted.get_mut(module).unwrap().insert_str(0, import);
        assert!(!upward_imports(&planted).is_empty(), "{import} in {module} went unnoticed");
    }
}
