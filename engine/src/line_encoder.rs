//! From lines of text to the ids that a model takes, with a warning for what the model will not see or understand.

use std::cell::Cell;

use lockstep_spec::setting::{MAX_LENGTH, SPLIT_SENTENCES};
use lockstep_text::{Line, MAX_LINE_BYTES, Segmenter, Side, Vocabulary};

use crate::Error;
use crate::paragraph::Paragraph;

/// A fault that may well be on every line is pointed out this often.
const LINES_NAMED: u32 = 3;
const TAGS_NAMED: usize = 10;

/// In its methods, `file` is for messages.
#[derive(Clone)]
pub struct LineEncoder {
    pub vocabulary: Vocabulary,
    /// Every source in training began with one of these, unless there are none.
    tag_ids: Vec<u32>,
    unknown_ids: [Option<u32>; 2],
    untagged_lines: Cell<u32>,
    unknown_lines: Cell<u32>,
    has_seen_paragraph: Cell<bool>,
}

impl LineEncoder {
    pub fn new(vocabulary: Vocabulary, tag_ids: Vec<u32>) -> Self {
        let unknown_ids = Side::BOTH.map(|side| vocabulary.unknown_id(side));
        Self {
            vocabulary,
            tag_ids,
            unknown_ids,
            untagged_lines: 0.into(),
            unknown_lines: 0.into(),
            has_seen_paragraph: false.into(),
        }
    }

    /// As [`Self::truncated`], for a line that the model is to translate.
    pub fn source(&self, line: &Line, file: &str, limit: usize) -> Result<Vec<u32>, Error> {
        let ids = self.truncated(Side::Source, line, file, limit)?;
        self.check_tag(&ids, file, line.number);
        Ok(ids)
    }

    /// As [`Self::source`], for each sentence of the line.
    pub fn split(&self, line: &Line, segmenter: &Segmenter, file: &str, limit: usize) -> Result<Paragraph, Error> {
        if line.cut {
            let problem =
                format!("it is over the limit of {MAX_LINE_BYTES} bytes; put each paragraph on a line of its own");
            return Err(lockstep_text::Error::BadLine { file: file.into(), line: line.number, problem }.into());
        }
        let (texts, spacing) = segmenter.split(&line.text);
        let encode = |text| self.source(&Line { number: line.number, text, cut: false }, file, limit);
        let sentences = texts.into_iter().map(encode).collect::<Result<_, _>>()?;
        Ok(Paragraph { line: line.number, sentences, spacing: Some(spacing) })
    }

    /// As [`Self::source`], with a warning for the first line that should have been split.
    pub fn unsplit(&self, line: &Line, segmenter: &Segmenter, file: &str, limit: usize) -> Result<Paragraph, Error> {
        if !self.has_seen_paragraph.get() && !self.vocabulary.is_ids() && segmenter.is_paragraph(&line.text) {
            self.has_seen_paragraph.set(true);
            tracing::warn!(
                "{file} line {} has several sentences, and a model of single ones may leave some out; see {SPLIT_SENTENCES}",
                line.number
            );
        }
        Ok(Paragraph::whole(line.number, self.source(line, file, limit)?))
    }

    /// At most `limit` ids, the last of them EOS; none for a blank line.
    pub fn truncated(&self, side: Side, line: &Line, file: &str, limit: usize) -> Result<Vec<u32>, Error> {
        let mut ids = self.whole(side, line, file)?;
        if ids.len() > limit || line.cut {
            tracing::warn!("{file} line {} is too long and was cut to {limit} tokens; see {MAX_LENGTH}", line.number);
        }
        if ids.len() > limit {
            ids.truncate(limit - 1);
            ids.push(self.vocabulary.special_tokens().eos);
        }
        Ok(ids)
    }

    /// A blank side is a lone EOS. A pair that is too long comes back empty, since the score of a part would mislead.
    pub fn pair(&self, pair: &[Line; 2], files: &[String; 2], limit: usize) -> Result<[Vec<u32>; 2], Error> {
        let mut sides = [Vec::new(), Vec::new()];
        for side in Side::BOTH {
            let line = &pair[side as usize];
            let file = &files[side as usize];
            sides[side as usize] = self.whole(side, line, file)?;
            if sides[side as usize].len() > limit || line.cut {
                let number = line.number;
                tracing::warn!("{file} line {number} has more than {limit} tokens and gets no score; see {MAX_LENGTH}");
                return Ok(Default::default());
            }
        }
        self.check_tag(&sides[0], &files[0], pair[0].number);
        Ok(sides.map(|ids| if ids.is_empty() { vec![self.vocabulary.special_tokens().eos] } else { ids }))
    }

    fn whole(&self, side: Side, line: &Line, file: &str) -> Result<Vec<u32>, Error> {
        let ids = self.vocabulary.encode_side(side, &line.text, file, line.number)?;
        if self.unknown_ids[side as usize].is_some_and(|unknown| ids.contains(&unknown)) {
            warn_at_first(&self.unknown_lines, || {
                format!(
                    "{file} line {} has text that the vocabulary lacks, and that the model cannot read",
                    line.number
                )
            });
        }
        Ok(ids)
    }

    fn check_tag(&self, source: &[u32], file: &str, line: u64) {
        if lacks_tag(&self.tag_ids, source) {
            let problem = || missing_tag_problem(&self.vocabulary, &self.tag_ids);
            warn_at_first(&self.untagged_lines, || format!("{file} line {line} {}", problem()));
        }
    }
}

/// Whether `source` starts with none of the `tag_ids`, unless there are none.
pub fn lacks_tag(tag_ids: &[u32], source: &[u32]) -> bool {
    !tag_ids.is_empty() && source.first().is_some_and(|first| !tag_ids.contains(first))
}

/// Ends a message that starts with the source's name.
pub fn missing_tag_problem(vocabulary: &Vocabulary, tag_ids: &[u32]) -> String {
    let tags = Vec::from_iter(tag_ids.iter().take(TAGS_NAMED).map(|&id| vocabulary.decode(&[id])));
    let more = if tag_ids.len() > TAGS_NAMED { " ..." } else { "" };
    format!(
        "starts with none of the model's tags, as every source in its training did; start it with one of: {}{more}",
        tags.join(" ")
    )
}

fn warn_at_first(count: &Cell<u32>, message: impl FnOnce() -> String) {
    count.set(count.get().saturating_add(1));
    match count.get() {
        ..LINES_NAMED => tracing::warn!("{}", message()),
        LINES_NAMED => tracing::warn!("{} (further such lines are not named)", message()),
        _ => {}
    }
}

/// Text that came from no file, as its line `number`.
pub fn line(number: u64, text: &str) -> Line {
    Line { number, text: text.into(), cut: false }
}
