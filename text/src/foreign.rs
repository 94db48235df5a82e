//! Formats that hold sentences, but not one on each line. They are refused by name, since parts would pass for text.

use std::path::Path;

use lockstep_spec::setting::{BLEU_CORPUS, CORPUS};

use crate::Error;

/// Enough to reach the root element past a declaration, a document type and a licence.
pub(crate) const PROLOGUE_BYTES: u64 = 4096;

struct Format {
    name: &'static str,
    remedy: Remedy,
}

enum Remedy {
    /// It is read as a corpus if it has this extension.
    Corpus(&'static str),
    TestSet,
    Other(&'static str),
}

const SGML: Format = Format { name: "a test set in SGML or XML", remedy: Remedy::TestSet };
const TMX: Format = Format { name: "a TMX translation memory", remedy: Remedy::Corpus("tmx") };
const XLIFF: Format = Format { name: "an XLIFF file", remedy: Remedy::Corpus("xliff") };
const PARQUET: Format = Format { name: "a Parquet table", remedy: Remedy::Corpus("parquet") };
const XML: Format =
    Format { name: "an XML document", remedy: Remedy::Other("take out its sentences, and put one on each line") };
const ARROW: Format = Format { name: "an Arrow table", remedy: Remedy::Other("save it as Parquet") };
const SPREADSHEET: Format = Format { name: "a spreadsheet", remedy: Remedy::Other("save it as CSV in UTF-8") };

/// Markup, by its root element.
const ROOTS: [(&str, Format); 8] = [
    ("srcset", SGML),
    ("refset", SGML),
    ("tstset", SGML),
    ("mteval", SGML),
    ("dataset", SGML),
    ("tmx", TMX),
    ("xliff", XLIFF),
    ("Workbook", SPREADSHEET),
];

impl Format {
    fn refusal(&self, file: &str) -> Error {
        let remedy = match self.remedy {
            Remedy::Corpus(extension) => {
                format!("pass it as {CORPUS} or {BLEU_CORPUS}, under a name that ends in .{extension}")
            }
            Remedy::TestSet => "test sets and `lockstep bleu` read it under a name that ends in .sgm or .xml".into(),
            Remedy::Other(remedy) => remedy.into(),
        };
        Error::ForeignFormat { file: file.into(), format: self.name, remedy }
    }
}

/// `head` is the first bytes of `file`.
pub(crate) fn check_binary(head: &[u8], file: &str) -> Result<(), Error> {
    // A workbook is a zip archive or an OLE file, as other documents are.
    let extension = Path::new(file).extension().unwrap_or_default().to_ascii_lowercase();
    let is_workbook = ["xls", "xlsx", "xlsm", "xlsb", "ods"].iter().any(|name| extension == *name);
    let format = match head {
        [b'P', b'A', b'R', b'1', 0x15, ..] => PARQUET,
        [b'A', b'R', b'R', b'O', b'W', b'1', 0, ..] | [0xff, 0xff, 0xff, 0xff, _, _, 0, 0, ..] => ARROW,
        [b'P', b'K', 3, 4, ..] | [0xd0, 0xcf, 0x11, 0xe0, ..] if is_workbook => SPREADSHEET,
        _ => return Ok(()),
    };
    Err(format.refusal(file))
}

/// Whether a file's first line starts a document. Other tags, HTML's among them, may well start a sentence.
pub(crate) fn starts_markup(line: &[u8]) -> bool {
    let line = line.trim_ascii_start();
    let name = line.strip_prefix(b"<!DOCTYPE ").or(line.strip_prefix(b"<")).unwrap_or_default();
    starts_with_name(name, "?xml") || ROOTS.iter().any(|(root, _)| *root != "dataset" && starts_with_name(name, root))
}

/// The refusal of the document that starts with `prologue`.
pub(crate) fn markup_refusal(prologue: &[u8], file: &str) -> Error {
    let mut tags = prologue.split(|&byte| byte == b'<');
    let known = tags.find_map(|tag| ROOTS.iter().find(|(root, _)| starts_with_name(tag, root)));
    known.map_or(&XML, |(_, format)| format).refusal(file)
}

fn starts_with_name(tag: &[u8], name: &str) -> bool {
    let next = tag.strip_prefix(name.as_bytes()).and_then(<[u8]>::first);
    next.is_some_and(|&byte| byte == b'>' || byte.is_ascii_whitespace())
}
