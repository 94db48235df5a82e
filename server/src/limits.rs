//! What one client can take of the server. `docs/serving.md` states these.

use std::time::Duration;

pub const BODY_KIBIBYTES: usize = 256;
pub const HEAD_BYTES: usize = 32 << 10;
pub const SENTENCES_IN_A_REQUEST: usize = 1000;
pub const QUEUED_SENTENCES: usize = 4000;
/// Half of the files that a process may usually have open.
pub const CONNECTIONS: usize = 512;
/// For a request's head, for its body, for an idle connection, and for a client that does not read its answer.
pub const CLIENT_TIMEOUT: Duration = Duration::from_secs(10);
