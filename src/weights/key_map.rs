//! What a model's original code calls a denoiser's layers, which it may fuse or reorder. Single files
//! and adapters both use those names.

/// A layer, or a bare parameter.
#[derive(Clone, Copy)]
pub struct Module<'a> {
    pub name: &'a str,
    /// Its weight's.
    pub shape: &'a [usize],
}

/// A weight's or a bias's layer, or the whole name of any other parameter.
pub fn module_of(parameter: &str) -> &str {
    parameter.strip_suffix(".weight").or(parameter.strip_suffix(".bias")).unwrap_or(parameter)
}

/// Gives a layer's name in another format, where that differs.
pub type Rename = fn(Module) -> Option<Alias>;

/// Another format's name for one of our layers, which may be only a part of that format's layer.
pub struct Alias {
    pub name: String,
    pub part: Part,
}

/// Our names, the original ones, and which part of those ours are.
type NameTable = [(&'static str, &'static str, Part)];

impl Alias {
    pub fn find(table: &NameTable, module: &str) -> Option<Self> {
        let &(_, name, part) = table.iter().find(|(ours, ..)| *ours == module)?;
        Some(Self { name: name.to_owned(), part })
    }

    /// For a module in a numbered list of blocks, whose name is `ours` here and `theirs` there.
    pub fn in_block([ours, theirs]: [&str; 2], table: &NameTable, module: &str) -> Option<Self> {
        let (number, leaf) = module.strip_prefix(ours)?.strip_prefix('.')?.split_once('.')?;
        Self::find(table, leaf)
            .map(|leaf| Self { name: format!("{theirs}.{number}.{}", leaf.name), ..leaf })
    }
}

/// Which of the original layer's outputs are ours.
#[derive(Clone, Copy)]
pub enum Part {
    /// All of them.
    Whole,
    /// One of several equal parts, such as the keys of a fused `qkv`.
    Fused { index: usize, of: usize },
    /// The outputs that follow the first `multiple × in_features`.
    After { multiple: usize },
    /// All of them, with the two halves exchanged.
    Swapped,
}

/// Where a parameter's rows lie in a stored tensor. They wrap around at its end.
#[derive(Clone, Copy)]
pub struct Rows {
    pub first: usize,
    pub total: usize,
}

impl Part {
    /// One of the three equal parts of a fused `qkv`.
    pub const fn qkv(index: usize) -> Self {
        Self::Fused { index, of: 3 }
    }

    /// For a layer whose weight has this shape.
    pub fn rows(self, shape: &[usize]) -> Rows {
        let outputs = shape[0];
        match self {
            Self::Whole => Rows { first: 0, total: outputs },
            Self::Fused { index, of } => Rows { first: index * outputs, total: of * outputs },
            Self::After { multiple } => {
                Rows { first: multiple * shape[1], total: multiple * shape[1] + outputs }
            }
            Self::Swapped => Rows { first: outputs / 2, total: outputs },
        }
    }
}
