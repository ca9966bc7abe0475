//! Progress callbacks for downloads, loading and requests.

#[derive(Clone, Copy)]
pub enum Unit {
    Bytes,
    Items,
    Samples,
}

pub struct Progress<'a> {
    pub task: &'a str,
    pub done: u64,
    pub total: u64,
    pub unit: Unit,
}

pub type Report<'a> = &'a (dyn Fn(Progress) + Sync);

pub const SILENT: Report<'static> = &|_| {};
