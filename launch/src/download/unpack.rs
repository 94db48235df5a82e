//! From checked archives to plain texts, a sentence a line.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, BufWriter, Read, Write};
use std::path::Path;

use flate2::read::MultiGzDecoder;
use lockstep_coordinator::counted;
use lockstep_text::sgml_segments;

use super::description::{Archive, Description, Destination};
use super::{cannot, partial};
use crate::failure::Failure;

struct Text {
    file: BufWriter<File>,
    lines: usize,
}

/// The texts that are being written, by name.
type Texts<'a> = BTreeMap<&'a str, Text>;

/// A text that exists is left alone, since a run may be using it or its owner may have changed it.
pub fn all(description: &Description, folder: &Path) -> Result<(), Failure> {
    let mut texts = Texts::new();
    for name in description.texts() {
        let path = folder.join(name);
        if path.exists() {
            tracing::info!("kept {}, which was there", path.display());
            continue;
        }
        let file = File::create(partial(&path)).map_err(cannot("write", &path))?;
        texts.insert(name, Text { file: BufWriter::new(file), lines: 0 });
    }
    if texts.is_empty() {
        return Ok(());
    }
    for archive in &description.archives {
        let path = folder.join(archive.name());
        tracing::info!("unpacking {}", archive.name());
        unpack(archive, &path, &mut texts).map_err(cannot("unpack", &path))?;
    }
    for (name, Text { mut file, lines }) in texts {
        let path = folder.join(name);
        let synced = file.flush().and_then(|()| file.get_ref().sync_all());
        synced.and_then(|()| fs::rename(partial(&path), &path)).map_err(cannot("write", &path))?;
        tracing::info!("wrote {}, {}", path.display(), counted(lines, "line"));
    }
    Ok(())
}

fn unpack(archive: &Archive, path: &Path, texts: &mut Texts<'_>) -> io::Result<()> {
    let contents = MultiGzDecoder::new(File::open(path)?);
    let mut append = |name: &str, input: &mut dyn Read, origin: &str| {
        texts.get_mut(name).map_or(Ok(()), |text| text.append(input, origin))
    };
    let mut wanted = match &archive.into {
        Destination::Whole(name) => return append(name, &mut { contents }, archive.name().trim_end_matches(".gz")),
        Destination::Members(members) => members.clone(),
    };
    for entry in tar::Archive::new(contents).entries()? {
        let mut entry = entry?;
        let member = String::from_utf8_lossy(&entry.path_bytes()).trim_start_matches("./").to_owned();
        if entry.header().entry_type().is_file()
            && let Some(name) = wanted.remove(&member)
        {
            append(&name, &mut entry, &member)?;
        }
        if wanted.is_empty() {
            break;
        }
    }
    wanted.keys().next().map_or(Ok(()), |member| Err(io::Error::other(format!("it has no file {member}"))))
}

impl Text {
    /// Only LF ends a line, and the last gets one, so that joined texts stay aligned.
    fn append(&mut self, input: &mut dyn Read, origin: &str) -> io::Result<()> {
        if !origin.ends_with(".sgm") {
            return BufReader::new(input).split(b'\n').try_for_each(|line| self.write_line(&line?));
        }
        let sentences = sgml_segments(&io::read_to_string(input)?, origin).map_err(io::Error::other)?;
        sentences.iter().try_for_each(|sentence| self.write_line(sentence.as_bytes()))
    }

    fn write_line(&mut self, line: &[u8]) -> io::Result<()> {
        self.lines += 1;
        self.file.write_all(line).and_then(|()| self.file.write_all(b"\n"))
    }
}
