//! The cases, in families. Sizes are mostly odd. The small ones straddle vectors, tiles and bands; the large ones
//! reach past twice each block, chunk and run, and past the scratch memory that a thread has anyway.

pub mod activate;
pub mod attention;
pub mod batch_norm;
pub mod candidates;
pub mod constrain;
pub mod digest;
pub mod ensemble;
pub mod epilogues;
pub mod fused;
pub mod loss;
pub mod matmuls;
pub mod quantize;
pub mod rows;
pub mod sample;
pub mod update;
