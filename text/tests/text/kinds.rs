//! Compression, UTF-16, TSV and blank lines at the end.

use lockstep_text::{Error, Inputs, LineReader, PairFiles, RawCorpus, SideChoice};

use crate::support::{Folder, assert_refused, read_aligned, sides};

fn texts(contents: &[u8]) -> Result<Vec<String>, Error> {
    LineReader::open(&Folder::new().file(contents))?.map(|line| Ok(line?.text)).collect()
}

#[test]
fn zstd_and_xz_are_read_to_the_last_member_and_checked() {
    let expected = [["A dog runs.", "Zwei Männer 🙂"].repeat(20), vec!["the last"]].concat();
    let (zstd, xz) =
        (&include_bytes!("../samples/two-members.zst")[..], &include_bytes!("../samples/two-members.xz")[..]);
    assert_eq!(texts(&[b"\x50\x2a\x4d\x18\x02\0\0\0ab", zstd].concat()).unwrap(), expected);
    for whole in [zstd, xz] {
        assert_eq!(texts(whole).unwrap(), expected);
        // Only a cut between the members cannot be seen.
        assert_eq!((6..whole.len()).filter(|&length| texts(&whole[..length]).is_ok()).count(), 1);
        let mut flipped = whole.to_vec();
        flipped[whole.windows(4).position(|word| word == b"last").unwrap()] ^= 1;
        assert_refused(texts(&flipped), &["file-1", "damaged"]);
    }
}

#[test]
fn utf16_may_be_cut_anywhere_by_a_buffer_but_not_by_its_end() {
    let line = "a🙂".repeat(40_000);
    let bytes = Vec::from_iter(format!("\u{feff}{line}\r\n🙂").encode_utf16().flat_map(u16::to_le_bytes));
    assert_eq!(texts(&bytes).unwrap(), [&line, "🙂"]);
    (1..4).for_each(|lost| assert_refused(texts(&bytes[..bytes.len() - lost]), &["line 2"]));
}

#[test]
fn a_tsv_line_has_one_tab() {
    let folder = Folder::new();
    let read = |text| RawCorpus::read(&Inputs { tsv: vec![folder.file(text)], ..Inputs::default() }, folder.path());
    assert_eq!(read("a\t\u{feff}x\n\nb\t\nc\tz\t\n\n").unwrap().digest(), folder.raw("a\n\nb\nc", "x\n\n\nz").digest());
    assert_refused(read("a\tx\nb y"), &["line 2: 0 tabs"]);
    assert_refused(read("a\tx\t0.9"), &["line 1: 2 tabs", "`columns`"]);
}

#[test]
fn blank_lines_at_the_end_are_set_aside_unless_they_could_hide_a_missing_line() {
    let folder = Folder::new();
    let read = |sources: &[&str], targets: &[&str]| {
        let files = |side: &[&str]| Vec::from_iter(side.iter().map(|text| folder.file(text)));
        RawCorpus::read(&sides(&files(sources), &files(targets)), folder.path()).map(|raw| raw.digest())
    };
    let clean = read(&["a\nb"], &["x\ny"]).unwrap();
    assert_eq!(read(&["a\nb\n\n \n"], &["x\ny\n\n"]).unwrap(), clean);
    assert_eq!(read(&["a\n\n", "b"], &["x", "y\n\n"]).unwrap(), clean);
    assert_eq!(read(&["a\n\n", "b"], &["x\ny\n\n"]).unwrap(), clean);
    assert_refused(read(&["a\nb\n\n\n"], &["x\ny\nz"]), &["4 in", "3 in"]);

    let [padded, two, three] = ["a\nb\n\n\n", "x\ny", "x\ny\nz"].map(|text| folder.file(text));
    assert_eq!(read_aligned(&[&padded, &two]).unwrap()[0], ["a", "b"]);
    assert_refused(read_aligned(&[&padded, &three]), &["4 in"]);
    let pairs = |other| {
        PairFiles::Sides([&padded, other]).stream(&SideChoice::default()).unwrap().collect::<Result<Vec<_>, _>>()
    };
    assert_eq!(pairs(&two).unwrap().len(), 2);
    assert_refused(pairs(&three), &["4 in"]);
}
