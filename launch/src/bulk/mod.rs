//! What `translate` and `score` share: a line of output for each line of input, on any number of workers or ranks.

mod resume;
mod sharing;
mod stream;

pub use sharing::BulkJob;
pub use stream::{Stream, is_file};
