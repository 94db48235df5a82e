//! Tests of the public interface, in one binary so that they link once.

mod batches;
mod corpus;
mod grammar;
mod kinds;
mod lines;
mod pretrained;
mod records;
mod scores;
mod segment;
mod support;
mod vocabulary;
