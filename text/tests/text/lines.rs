use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::mpsc;
use std::thread;

use lockstep_text::{Error, Line, LineReader, MAX_LINE_BYTES};

use crate::support::{Folder, assert_refused, gzip, name, read_aligned};

fn read(contents: impl AsRef<[u8]>) -> Result<Vec<Line>, Error> {
    LineReader::open(&Folder::new().file(contents))?.collect()
}

fn texts(contents: impl AsRef<[u8]>) -> Vec<String> {
    read(contents).unwrap().into_iter().map(|line| line.text).collect()
}

#[test]
fn only_lf_ends_a_line() {
    let lines = ["a\rb", "c\u{2028}d\u{2029}e", "f\u{85}g\th", "Å", "", "x", "last"];
    for ending in ["\n", "\r\n"] {
        assert_eq!(texts(lines.join(ending)), lines);
        assert_eq!(texts(lines.join(ending) + ending), lines);
    }
    assert_eq!(texts("a\r\r\n"), ["a\r"]);
    assert_eq!(texts("\n"), [""]);
    assert!(texts("").is_empty());
}

#[test]
fn boms_are_dropped_at_the_start_of_any_line() {
    assert_eq!(texts("\u{feff}a\n\u{feff}\u{feff}b\n\u{feff}\nc\u{feff}\n\u{feff}"), ["a", "b", "", "c\u{feff}"]);
}

#[test]
fn gzip_members_are_joined() {
    assert_eq!(texts([gzip("\u{feff}a\nb"), gzip(""), gzip("c\r\nd\n")].concat()), ["a", "bc", "d"]);
}

#[test]
fn damaged_gzip_is_refused() {
    let mut whole = gzip("one\ntwo\nthree\n".repeat(20));
    for length in 2..whole.len() {
        assert_refused(read(&whole[..length]), &["file-1", "truncated compressed"]);
    }
    let checksum = whole.len() - 8;
    whole[checksum] ^= 1;
    assert_refused(read(&whole), &["damaged"]);
    assert_eq!(LineReader::open(&Folder::new().file(whole)).unwrap().take(99).filter(Result::is_err).count(), 1);
}

#[test]
fn other_formats_are_named() {
    let tar = [b"a.txt".as_slice(), &[0; 252], b"ustar", &[0; 250], b"text\n"].concat();
    let formats: [(&[u8], &str); 5] = [
        (b"\xff\xfe\0\0H\0\0\0", "UTF-32"),
        (b"BZh91AY&SY", "bzip2"),
        (b"PK\x03\x04", "zip archive"),
        (&tar, "tar archive"),
        (&gzip(gzip("a")), "twice"),
    ];
    for (contents, format) in formats {
        assert_refused(read(contents), &["file-1", format]);
        assert_refused(read(gzip(contents)), &["file-1", format]);
    }
    assert_eq!(texts("BZh9 is a postcode"), ["BZh9 is a postcode"]);
}

#[test]
fn a_long_line_is_cut_between_characters_and_the_next_is_intact() {
    for padding in 0..4 {
        let long = "a".repeat(padding) + &"🙂".repeat(MAX_LINE_BYTES / 2);
        let lines = read(format!("{long}\nnext\n{long}")).unwrap();
        assert_eq!(lines.len(), 3);
        assert!(lines[0].cut && lines[2].cut && long.starts_with(&lines[0].text));
        assert_eq!(lines[0].text.len(), MAX_LINE_BYTES - (4 - padding) % 4);
        assert_eq!(lines[1], Line { number: 2, text: "next".into(), cut: false });
    }
}

#[test]
fn the_limit_counts_neither_bom_nor_ending() {
    for (start, ending) in [("", "\n"), ("\u{feff}", "\r\n")] {
        for excess in 0..4 {
            let lines = read(format!("{start}{}{ending}b", "a".repeat(MAX_LINE_BYTES + excess))).unwrap();
            assert_eq!((lines[0].cut, lines[0].text.len()), (excess > 0, MAX_LINE_BYTES));
            assert_eq!(lines[1].text, "b");
        }
    }
}

#[test]
fn reading_goes_on_after_invalid_utf8() {
    let mut reader = LineReader::open(&Folder::new().file(b"a\nK\xe4se\nb")).unwrap().skip(1);
    assert_refused(reader.next().unwrap(), &["file-1, line 2", "byte 2 (0xE4)"]);
    assert_eq!(reader.next().unwrap().unwrap(), Line { number: 3, text: "b".into(), cut: false });
}

#[test]
fn a_line_from_a_pipe_comes_without_waiting_for_the_next() {
    let folder = Folder::new();
    let pipe = folder.pipe();
    let (answer, answered) = mpsc::channel();
    let path = pipe.clone();
    let typist = thread::spawn(move || {
        let mut pipe = File::create(path).unwrap();
        ["\n", "a\n", "longer\n"].map(|line| {
            pipe.write_all(line.as_bytes()).unwrap();
            answered.recv().unwrap()
        })
    });
    LineReader::open(&pipe).unwrap().for_each(|line| answer.send(line.unwrap().text).unwrap());
    assert_eq!(typist.join().unwrap(), ["", "a", "longer"]);
}

#[test]
fn a_missing_file_and_a_folder_are_bad_input() {
    let folder = Folder::new();
    assert_refused(LineReader::open(&folder.unused_path()), &["cannot read", "file-1"]);
    assert_refused(LineReader::open(folder.path()), &["cannot read", name(folder.path())]);
}

#[test]
fn aligned_files_must_match_line_for_line() {
    let folder = Folder::new();
    let (two, three) = (folder.file("a\n\n"), folder.file("a\nb\nc"));
    assert_eq!(read_aligned(&[&two, &folder.file(gzip("x\r\ny"))]).unwrap(), [["a", ""], ["x", "y"]]);
    assert_refused(
        read_aligned(&[&two, &three]),
        &[&format!("2 in {}", name(&two)), &format!("3 in {}", name(&three))],
    );
    let long = folder.file(format!("a\n{}", "b".repeat(MAX_LINE_BYTES + 1)));
    assert_refused(read_aligned(&[&two, &long]), &[name(&long), "line 2", "1048576"]);
    assert_refused(read_aligned(&[Path::new("-"); 2]), &["standard input"]);
}
