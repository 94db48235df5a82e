use std::fs;
use std::io::Write;
use std::path::Path;

use flate2::write::GzEncoder;
use lockstep_text::{
    Corpus, Cursor, Inputs, LineReader, PairFiles, Provenance, RawCorpus, Records, SideChoice, Store, StoreWriter,
    TestTexts, Vocabulary,
};
use tempfile::tempdir;
use xxhash_rust::xxh3::xxh3_128;

use crate::harness::{Random, fuzz, seeded};
use crate::{sample, write};

/// The text as some program might have saved it, and whether its CRs could then be taken for the ends of lines.
fn disguised(lines: &[String], random: &mut Random) -> (Vec<u8>, bool) {
    let ending = *random.pick(&["\n", "\r\n"]);
    let text = format!("{}{}{}", random.pick(&["", "\u{feff}"]), lines.join(ending), ending.repeat(random.below(3)));
    let is_ambiguous = lines.len() == 1 && text.split('\n').next().unwrap().matches('\r').count() > 1;
    let bytes = match random.below(4) {
        0 => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        1 => text.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => text.into_bytes(),
    };
    let gzip = |member: &[u8]| {
        let mut encoder = GzEncoder::new(Vec::new(), <_>::default());
        encoder.write_all(member).and_then(|()| encoder.finish()).unwrap()
    };
    let member_bytes = (random.below(3) == 0).then(|| 1 + random.below(bytes.len()));
    (member_bytes.map_or(bytes.clone(), |size| bytes.chunks(size).flat_map(gzip).collect()), is_ambiguous)
}

fn test_lines(files: PairFiles<'_>) -> Option<Vec<Vec<String>>> {
    Some(
        TestTexts::of_pairs(files, &[], &SideChoice::default())
            .ok()?
            .texts
            .into_iter()
            .map(|text| text.lines)
            .collect(),
    )
}

#[test]
fn records() {
    let folder = tempdir().unwrap();
    let choice = SideChoice { languages: ["en", "de"].map(|language| Some(language.into())), ..SideChoice::default() };
    for name in ["office.csv", "python.tsv", "hub.jsonl", "hub.parquet", "toolkit.tmx", "toolkit.xlf", "toolkit-2.xlf"]
    {
        // A page of Parquet may ask for up to 128 MiB.
        fuzz(name, &[sample(&format!("golden/formats/{name}"))], 400, |bytes| {
            let records = Records::open(&write(&folder, name, bytes), &choice);
            records.is_ok_and(|records| records.filter(Result::is_err).count() == 0)
        });
    }
    let sgml = "<refset><doc docid=\"1\" sysid=a><seg id=\"1\">A & B</seg>\n<seg id=\"2\"/></doc></refset>";
    let xml =
        "<dataset><doc id='1'><src><seg id='1'>A</seg></src><ref lang='de'><seg id='1'>B</seg></ref></doc></dataset>";
    for (name, text) in [("test.sgm", sgml), ("test.xml", xml)] {
        fuzz(name, &[text.into()], 16, |bytes| {
            let path = write(&folder, name, bytes);
            test_lines(PairFiles::Corpus(&path)).or(test_lines(PairFiles::Sides([&path, &path]))).is_some()
        });
    }
}

#[test]
fn corpus() {
    let (folder, mut random, mut samples) = (tempdir().unwrap(), seeded(), Vec::new());
    let read = |inputs: Inputs| RawCorpus::read(&inputs, folder.path());
    let tsv = |bytes: &[u8]| Inputs { tsv: vec![write(&folder, "tsv", bytes)], ..Inputs::default() };
    for _ in 0..300 {
        let pairs = 1 + random.below(6);
        let mut sentence = |_| {
            let pieces = ["a", " ", "Å", "猫", "🙂", "\u{a0a}", "\u{2028}", "\r"];
            format!("xy{}z", String::from_iter((0..random.below(9)).map(|_| *random.pick(&pieces))))
        };
        let [sources, targets] = [(); 2].map(|()| Vec::from_iter((0..pairs).map(&mut sentence)));
        let joined = Vec::from_iter(sources.iter().zip(&targets).map(|(source, target)| format!("{source}\t{target}")));
        // A lone line with several CRs is refused however it is saved.
        let clean = read(tsv((joined.join("\n") + "\n").as_bytes())).map(|corpus| corpus.digest()).ok();
        assert_eq!(clean.is_none(), pairs == 1 && joined[0].matches('\r').count() > 1);
        let has_ambiguous_target = pairs == 1 && targets[0].matches('\r').count() > 1;
        let check = |inputs, is_ambiguous: bool| match read(inputs) {
            Ok(corpus) => {
                assert!(!is_ambiguous && clean.as_ref().is_none_or(|it| *it == corpus.digest()), "{joined:?}")
            }
            Err(error) => assert!(is_ambiguous && error.to_string().contains("CR alone"), "{joined:?}: {error}"),
        };
        let (bytes, is_ambiguous) = disguised(&joined, &mut random);
        check(tsv(&bytes), is_ambiguous);
        let test_set = test_lines(PairFiles::Tsv(&write(&folder, "test", &bytes)));
        assert_eq!(test_set, (!is_ambiguous).then(|| vec![sources.clone(), targets.clone()]));
        samples.extend((!is_ambiguous).then_some(bytes));
        let (bytes, is_ambiguous) = disguised(&sources, &mut random);
        let sources = vec![write(&folder, "source", &bytes)];
        let targets = vec![write(&folder, "target", (targets.join("\n") + "\n").as_bytes())];
        check(Inputs { sources, targets, ..Inputs::default() }, is_ambiguous || has_ambiguous_target);
    }
    samples.truncate(16);
    samples.extend(["xz", "zst"].map(|ending| sample(&format!("text/tests/samples/two-members.{ending}"))));

    // A compressed file may ask for a window of up to 256 MiB.
    fuzz("corpus", &samples, 400, |bytes| {
        let columns = tsv(bytes);
        let (sources, targets) = (columns.tsv.clone(), columns.tsv.clone());
        let lines = LineReader::open(&sources[0]).map_or(0, Iterator::count) as u64;
        let test_set = PairFiles::Tsv(&sources[0]);
        assert_eq!(test_set.stream(&SideChoice::default()).map_or(0, Iterator::count) as u64, lines);
        assert!(test_lines(test_set).map_or(0, |sides| sides[0].len()) as u64 <= lines);
        let pairs =
            [columns, Inputs { sources, targets, ..Inputs::default() }].map(|inputs| Some(read(inputs).ok()?.pairs()));
        assert!(pairs[0] <= Some(lines) && pairs[1].is_none_or(|pairs| pairs == lines), "{pairs:?} of {lines}");
        pairs[1].is_some()
    });
}

#[test]
fn store() {
    let folder = tempdir().unwrap();
    let tsv = vec![write(&folder, "a", b"2 3\t4\n5\t6 7 8\n"), write(&folder, "b", b"8\t2\n3 3\t4 4\n")];
    let raw = RawCorpus::read(&Inputs { tsv, weights: vec![2.0, 0.5], ..Inputs::default() }, folder.path()).unwrap();
    let provenance =
        Provenance { stamp: None, max_length: 8, budget: 8, vocabulary_request: None, cleaned_against: None };
    let path = folder.path().join("store");
    StoreWriter::claim(&path).unwrap().write(&raw, Vocabulary::ids(9), provenance, &mut |_| ()).unwrap();
    let [corpus, manifest] = ["corpus.bin", "prepared.json"].map(|name| fs::read(path.join(name)).unwrap());

    let checksum = |bytes: &[u8]| format!("{:032x}", xxh3_128(bytes));
    fuzz("store", &[corpus.clone(), manifest.clone()], 4, |bytes| {
        // The checksum is mended, so that the checks behind it are reached.
        let mended = String::from_utf8_lossy(&manifest).replace(&checksum(&corpus), &checksum(bytes));
        let is_manifest = bytes.starts_with(b"{");
        write(&folder, "store/corpus.bin", if is_manifest { &corpus } else { bytes });
        write(&folder, "store/prepared.json", if is_manifest { bytes } else { mended.as_bytes() });
        let Ok(store) = Store::open(&path) else { return false };
        assert!(store.manifest.report.to_string().starts_with("kept"));
        let (corpus, mut cursor, mut pairs) = (Corpus::open(&store.corpus_file()).unwrap(), Cursor::default(), 0);
        let special = store.vocabulary.special_tokens();
        while cursor.epoch == 0 {
            let batch = corpus.batch(1, 64, cursor);
            for ids in batch.pairs.iter().flat_map(|pair| [pair.source, pair.target]) {
                assert!(ids.ends_with(&[special.eos]) && ids.len() <= store.manifest.report.longest);
                assert!(ids.iter().all(|&id| id != special.pad && (id as usize) < store.vocabulary.size()));
            }
            (cursor, pairs) = (batch.next, pairs + batch.pairs.len() as u64);
        }
        assert_eq!(pairs, store.epoch_len);
        true
    });
}

fn record(example: &[u8]) -> Vec<u8> {
    let checksum = |bytes: &[u8]| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xa282_ead8).to_le_bytes();
    let length = (example.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), example, &checksum(example)].concat()
}

fn varint(value: usize) -> Vec<u8> {
    if value < 128 { vec![value as u8] } else { [vec![value as u8 | 128], varint(value >> 7)].concat() }
}

fn field(number: u8, contents: &[u8]) -> Vec<u8> {
    [&[number << 3 | 2], &varint(contents.len())[..], contents].concat()
}

#[test]
fn tfrecord() {
    let (folder, mut random, mut samples) = (tempdir().unwrap(), seeded(), Vec::new());
    let read = |inputs: Inputs| RawCorpus::read(&inputs, folder.path());
    let shard = |bytes: &[u8]| read(Inputs { shards: vec![write(&folder, "shard", bytes)], ..Inputs::default() });
    for _ in 0..30 {
        let mut side = |key: &str| {
            let ids = Vec::from_iter((0..=random.below(9)).map(|_| 2 + random.below(40_000)));
            let varints = ids.iter().chain(&[1]).map(|&id| varint(id));
            let list = match random.below(2) {
                0 => field(1, &Vec::from_iter(varints.flatten())),
                _ => varints.flat_map(|id| [vec![1 << 3], id].concat()).collect(),
            };
            let entry = field(1, &[field(1, key.as_bytes()), field(2, &field(3, &list))].concat());
            (Vec::from_iter(ids.iter().map(usize::to_string)).join(" "), entry)
        };
        let ([source, target, _], mut entries): ([_; 3], [_; 3]) = {
            let sides = ["inputs", "targets", "other"].map(&mut side);
            (sides.clone().map(|side| side.0), sides.map(|side| side.1))
        };
        entries.rotate_left(random.below(3));
        samples.push(field(1, &entries.concat()));
        let tsv = vec![write(&folder, "tsv", format!("{source}\t{target}").as_bytes())];
        let expected = read(Inputs { tsv, ..Inputs::default() }).unwrap().digest();
        assert_eq!(shard(&record(&samples[samples.len() - 1])).unwrap().digest(), expected);
    }
    samples.truncate(6);
    samples.push(sample("golden/subtokenizer/examples.tfrecord"));
    // As a whole file, and as an Example behind sound checksums.
    fuzz("tfrecord", &samples, 8, |bytes| shard(bytes).is_ok() | shard(&record(bytes)).is_ok());
}

#[test]
fn subtokens() {
    let line = "Ein snake_case \\u Zug, 7 × 漢字";
    fuzz("subtokens", &[sample("golden/subtokenizer/vocab.txt")], 16, |bytes| {
        let Ok(vocabulary) = Vocabulary::from_text(&String::from_utf8_lossy(bytes), Path::new("")) else {
            return false;
        };
        if let Ok(ids) = vocabulary.encode(line, "", 1) {
            assert_eq!(vocabulary.decode(&ids), line);
        }
        assert!(!vocabulary.decode(&Vec::from_iter(0..200)).contains('\n'));
        Vocabulary::from_json(&vocabulary.to_json().unwrap(), Path::new("")).unwrap().same_as(&vocabulary)
    });
}
