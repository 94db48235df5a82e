//! Corpora whose records hold both sides, and WMT's test sets.

use std::fs;
use std::path::{Path, PathBuf};

use lockstep_text::{Error, PairFiles, Records, Role, SideChoice, TestTexts};

use crate::support::{Folder, assert_refused, gzip};

const PAIRS: [[&str; 2]; 2] = [["A dog, running.", "Ein Hund; er läuft."], ["Yes", "Ja"]];

/// `en de` gives languages, and `=2 4` columns.
fn choice(words: &str) -> SideChoice {
    let both =
        |words: &str| [0, 1].map(|at| words.split(' ').nth(at).filter(|word| !word.is_empty()).map(String::from));
    match words.strip_prefix('=') {
        Some(columns) => SideChoice { columns: Some(both(columns).map(Option::unwrap)), ..SideChoice::default() },
        None => SideChoice { languages: both(words), ..SideChoice::default() },
    }
}

fn named(folder: &Folder, name: &str, contents: impl AsRef<[u8]>) -> PathBuf {
    fs::write(folder.path().join(name), contents).unwrap();
    folder.path().join(name)
}

/// An untranslated record is two empty sides.
fn read(name: &str, contents: impl AsRef<[u8]>, words: &str) -> Result<Vec<[String; 2]>, Error> {
    let records = Records::open(&named(&Folder::new(), name, contents), &choice(words))?;
    records.map(|record| Ok(record?.pair().unwrap_or_default().map(String::from))).collect()
}

fn tmx(source_language: &str, units: &[&[(&str, &str)]]) -> String {
    let variant = |(language, text): &(&str, &str)| format!("<tuv xml:lang=\"{language}\"><seg>{text}</seg></tuv>");
    let units = units.iter().map(|unit| format!("<tu>{}</tu>\n", String::from_iter(unit.iter().map(variant))));
    format!(
        "<tmx version=\"1.4\"><header srclang=\"{source_language}\"/><body>\n{}</body></tmx>",
        String::from_iter(units)
    )
}

#[test]
fn what_real_writers_saved_is_read_as_the_plain_files_are() {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../golden/formats");
    let plain = ["plain.en", "plain.de"].map(|name| fs::read_to_string(folder.join(name)).unwrap());
    let expected = Vec::from_iter(plain[0].lines().zip(plain[1].lines()).map(<[&str; 2]>::from));
    let names = fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let names = Vec::from_iter(names.filter(|name| !name.starts_with("plain")));
    assert_eq!(names.len(), 11);
    for name in names {
        let bytes = fs::read(folder.join(&name)).unwrap();
        for (name, bytes) in [(format!("{}.GZ", name.to_uppercase()), gzip(&bytes)), (name, bytes)] {
            for words in ["en de", "eng_Latn deu_Latn", "=en de"] {
                assert_eq!(read(&name, &bytes, words).unwrap()[..expected.len()], expected, "{name}");
            }
            let reversed = read(&name, &bytes, "de en").unwrap();
            assert_eq!([&reversed[0][1], &reversed[0][0]], expected[0], "{name}");
        }
    }
}

#[test]
fn a_table_may_have_a_title_a_header_empty_rows_and_other_columns() {
    let rows = "\"A dog, running.\",Ein Hund; er läuft.\nYes,Ja\n";
    for (name, text, words) in [
        ("a.csv", rows.to_owned(), ""),
        ("a.csv", format!("Source text,Target text\n{rows}"), "en de"),
        ("a.csv", format!("My memory\nSaved on,Monday\n\nEnglish (US),German\n,\n{rows}"), "en de"),
        ("a.csv", format!("English (United States),german_sentences\n{rows}"), ""),
        ("a.csv", format!("source,target,source_lang,target_lang\n{}", rows.replace('\n', ",en,de\n")), ""),
        ("a.csv", format!("Quelle,Ziel\n{rows}"), "=Quelle ziel"),
        (
            "a.csv",
            "sep=;\nid;DE-DE;EN-US\n1;\"Ein Hund; er läuft.\";A dog, running.\nid;DE-DE;EN-US\n2;Ja;Yes".into(),
            "en de",
        ),
        ("a.csv", format!(",{}", rows.replace("Yes", ",Yes")), ""),
        ("a.tsv", "7\tA dog, running.\t8\tEin Hund; er läuft.\n9\tYes\t10\tJa".into(), "=2 4"),
        ("a.txt", "eng\tdeu\tA dog, running.\tEin Hund; er läuft.\neng\tdeu\tYes\tJa".into(), "=3 4"),
    ] {
        assert_eq!(read(name, &text, words).unwrap(), PAIRS, "{text}");
    }
    for header in ["Deutsch,English", "Tysk,English", "German (Germany),English (United States)"] {
        assert_eq!(read("a.csv", format!("{header}\nJa,Yes"), "en de").unwrap(), PAIRS[1..], "{header}");
    }
    assert_eq!(read("a.tsv", "Yes\tJa\nSo soon?\tSo bald?\nOriginal text\tOriginal", "en de").unwrap().len(), 3);
    let mixed = "src,tgt,src_lang,tgt_lang\nYes,Oui,en,fr\nYes,Ja,en,de";
    assert_eq!(read("a.csv", mixed, "en de").unwrap(), [["", ""], PAIRS[1]]);
    assert_refused(read("a.csv", mixed, "en it"), &["`en to de`, `en to fr`"]);
    assert_eq!(read("a.csv", "It,Es\nNo,Nein", "").unwrap().len(), 2);
    assert_refused(read("a.csv", "en,de,fr\na,b,c", ""), &["`en`, `de`, `fr`", "`columns`"]);
    assert_refused(read("a.csv", "fr,es\na,b", "en de"), &["`fr`, `es`", "by en and de"]);
    assert_refused(read("a.tsv", "7\tYes\t8\tJa", ""), &["`1: 7`, `2: Yes`"]);
    assert_refused(read("a.csv", "en,de\nYes, please,Ja\n", ""), &["line 2", "has 2 columns, but this row has 3"]);
    assert_refused(read("a.xlsx", "", ""), &["a.xlsx", "as CSV"]);
}

#[test]
fn a_glossarys_row_is_no_header_unless_it_was_asked_for() {
    let glossary = "I,ich\nyou,du\nit,es\nEnglish,Deutsch\nYes,Ja";
    for words in ["", "=1 2"] {
        assert_eq!(read("a.csv", glossary, words).unwrap().len(), 5);
    }
    assert_eq!(read("a.csv", glossary, "en de").unwrap(), [["", ""], ["", ""], ["", ""], PAIRS[1]]);
    assert_refused(read("a.csv", "id,en,de\n1,Yes,Ja", "en id"), &["`id`, `en`, `de`"]);
    assert_eq!(read("a.csv", "id,en,de\nYa,Yes,Ja", "=en id").unwrap(), [["Yes", "Ya"]]);
}

#[test]
fn a_region_tells_the_script_of_chinese() {
    let memory = tmx("en", &[&[("en", "Dragon"), ("zh-TW", "龍")], &[("en", "Dragon"), ("zh-CN", "龙")]]);
    assert_eq!(read("a.tmx", &memory, "en zho_Hans").unwrap(), [["", ""], ["Dragon", "龙"]]);
    assert_eq!(read("a.tmx", &memory, "en zh-Hant").unwrap(), [["Dragon", "龍"], ["", ""]]);
}

#[test]
fn a_stray_quotation_mark_joins_no_lines() {
    let lines =
        [["\"Go,\" he said.", "\"Geh\", sagte er."], ["\"One", "Eins"], ["Two\"", "Zwei"], ["\"Hi!\"", "\"Hallo!\""]];
    assert_eq!(read("a.tsv", lines.map(|line| line.join("\t")).join("\n"), "").unwrap(), lines);

    for lines in [[["\"One", "Eins"], ["Two", "Zwei"], ["Three\"", "Drei"]], [["\"Go!\"", "Geh!"], PAIRS[1], PAIRS[1]]]
    {
        assert_eq!(read("a.tsv", lines.map(|line| line.join("\t")).join("\n"), "").unwrap(), lines);
    }

    let folder = Folder::new();
    let records = Records::open(&named(&folder, "a.csv", "a,b\n\"c,d\ne,f\n\"g\",h\n"), &choice("")).unwrap();
    let lines = Vec::from_iter(records.map(|record| record.map(|it| it.line).map_err(|error| error.bad_line())));
    assert_eq!(lines, [Ok(1), Err(Some(2)), Ok(3), Ok(4)]);
}

#[test]
fn json_fields_go_by_name_language_path_or_number() {
    let [[en, de], _] = PAIRS;
    for (record, words) in [
        (format!(r#"{{"id": "1", "translation": {{"de": "{de}", "en": "{en}"}}}}"#), "en"),
        (format!(r#"{{"id": "1", "translation": {{"id": "{de}", "en": "{en}"}}}}"#), "en id"),
        (format!(r#"{{"id": "1", "translation": {{"id": "{de}", "en": "{en}"}}}}"#), "=en id"),
        (format!(r#"{{"translation": {{"ceb": "{de}", "en": "{en}"}}, "id": "1"}}"#), "en"),
        (format!(r#"{{"src": "{en}", "output": "a system's", "ref": "{de}"}}"#), ""),
        (format!(r#"{{"target": "{de}", "source": "{en}", "source_id": "7"}}"#), ""),
        (format!(r#"{{"a": {{"b": "{en}"}}, "c": ["{de}"]}}"#), "=a.b c"),
        (format!(r#"{{"z": "{en}", "a": "{de}"}}"#), "=1 2"),
        (format!(r#"["{en}", "{de}"]"#), ""),
    ] {
        assert_eq!(read("a.jsonl", &record, words).unwrap(), PAIRS[..1], "{record}");
    }
    assert_refused(read("a.jsonl", r#"{"translation": {"de": "a", "en": "b"}}"#, ""), &["`translation.de`"]);
    assert_refused(
        read("a.jsonl", "{\"en\": \"a\", \"de\": \"b\"}\n{\"en\": 5, \"de\": \"b\"}", "en de"),
        &["line 2", "`en`"],
    );
    let mixed = ["fr", "de", "cs"]
        .map(|to| format!(r#"{{"src": "Yes", "tgt": "Ja", "source_lang": "en", "target_lang": "{to}"}}"#));
    assert_eq!(read("a.jsonl", mixed.join("\n"), "en de").unwrap(), [["", ""], PAIRS[1], ["", ""]]);
    assert_refused(read("a.json", "[\n{\"en\": \"a\"}\n]", "en de"), &["one JSON document"]);
    assert_eq!(
        read("a.jsonl", "{\"en\": \"a\"}\n{\"en\": \"b\", \"de\": \"c\\r\\nd\"}", "en de").unwrap(),
        [["", ""], ["b", "c d"]]
    );
}

#[test]
fn a_memorys_inline_codes_keep_their_text_and_lose_their_markup() {
    let marked =
        "Click <bpt i=\"1\">&lt;b&gt;</bpt><hi>Save</hi><ept i=\"1\">&lt;/b&gt;</ept>  <![CDATA[<now>]]>\r\n&#228;";
    let units: [&[_]; 2] = [&[("EN-US", marked), ("de", "x"), ("fr", "y")], &[("fr", "z"), ("en", "Alone")]];
    assert_eq!(read("a.tmx", tmx("en", &units), "en de").unwrap(), [["Click Save  <now> ä", "x"], ["", ""]]);
    assert_eq!(read("a.tmx", tmx("en", &units[1..]), "").unwrap(), [["Alone", "z"]]);
    for words in ["", "en it"] {
        assert_refused(read("a.tmx", tmx("en", &units), words), &["`EN-US`, `de`"]);
    }
    let regions = tmx("en", &[&[("en", "a"), ("pt-BR", "b"), ("pt-PT", "c")]]);
    assert_refused(read("a.tmx", &regions, "en pt"), &["`pt-BR`, `pt-PT`"]);
    assert_eq!(read("a.tmx", &regions, "en pt_PT").unwrap(), [["a", "c"]]);

    let first = r#"<xliff version="1.2"><file source-language="en" target-language="de"><body>
        <trans-unit><source>A <g id="1">b</g><x id="2"/></source><target>C<ph>%s</ph></target>
          <alt-trans><target>D</target></alt-trans></trans-unit>
        <trans-unit><source>New</source><target state="needs-translation">New</target></trans-unit>
        <trans-unit><source>E. F.</source><seg-source><mrk mtype="seg" mid="1">E.</mrk> <mrk mtype="seg" mid="2">F.</mrk></seg-source>
          <target><mrk mtype="seg" mid="2">H.</mrk> <mrk mtype="seg" mid="1">G.</mrk></target></trans-unit></body></file></xliff>"#;
    assert_eq!(read("a.xlf", first, "").unwrap(), [["A b", "C"], ["", ""], ["E.", "G."], ["F.", "H."]]);
    assert_refused(read("a.xlf", first, "en fr"), &["`en to de`"]);
    assert_eq!(read("a.xlf", first, "=target source").unwrap()[0], ["C", "A b"]);
    let reviewed = r#"<xliff><file><group translate="no"><trans-unit><source>A</source><target>B</target></trans-unit></group>
        <trans-unit><source>C<x ctype="lb"/>D</source><target>E<mrk mtype="x-sdl-deleted">F</mrk></target></trans-unit>
        <trans-unit><source>G</source><target xml:lang="fr">H</target></trans-unit></file></xliff>"#;
    assert_eq!(read("a.sdlxliff", reviewed, "en de").unwrap(), [["", ""], ["C D", "E"], ["", ""]]);
    let second = r#"<xliff version="2.1" srcLang="en" trgLang="de"><file><unit><originalData><data>x</data></originalData>
        <segment><source><pc id="1">A</pc></source><target>B<ph id="2"/></target></segment><ignorable><source> </source></ignorable>
        <segment><source>C</source></segment></unit></file></xliff>"#;
    assert_eq!(read("a.xliff", second, "").unwrap(), [["A", "B"], ["", ""]]);
}

#[test]
fn entities_deep_nesting_and_huge_records_are_refused() {
    let unit = |text: &str| tmx("en", &[&[("en", text), ("de", "x")]]);
    let declared = r#"<!DOCTYPE tmx [<!ENTITY a "aa"><!ENTITY b "&a;&a;"><!ENTITY c SYSTEM "other.txt">]>"#;
    for entity in ["&b;", "&c;"] {
        assert_refused(
            read("a.tmx", format!("{declared}\n{}", unit(entity)), ""),
            &["line 3", entity, "never expanded"],
        );
    }
    assert_refused(read("a.tmx", unit(&"<hi>".repeat(100_000)), ""), &["line 2", "nested deeper"]);
    assert_refused(read("a.jsonl", "[".repeat(100_000), ""), &["line 1", "recursion"]);
    let whole = unit("a");
    assert_refused(read("a.tmx", &whole[..whole.len() - 6], ""), &["cut short"]);
    let huge = "a".repeat(5 << 20);
    for (name, text) in
        [("a.tmx", unit(&huge)), ("a.csv", format!("a,b\n{huge},b")), ("a.jsonl", format!("[\"a\", \"b\"]\n{huge}"))]
    {
        assert_refused(read(name, text, ""), &["line 2", "over the limit"]);
    }
}

#[test]
fn wmts_test_sets_come_with_all_their_references() {
    let folder = Folder::new();
    let lines = |texts: TestTexts| Vec::from_iter(texts.texts.into_iter().map(|text| text.lines));
    let expected = [["A & B", "C"], ["a", "c"], ["x", ""]];
    let xml = r#"<dataset><collection><doc id="1"><src lang="en"><p><seg id="1">A &amp; B</seg></p></src>
        <ref lang="de" translator="A"><p><seg id="1">a</seg></p></ref><ref lang="de" translator="B"><seg id="1">x</seg></ref>
        <ref lang="cs" translator="C"><seg id="1">q</seg></ref></doc>
        <doc id="2" testsuite="t"><src lang="en"><seg id="1">T</seg></src></doc>
        <doc id="3"><src lang="en"><seg id="1">C</seg><seg id="2">D</seg></src><ref lang="de" translator="A"><seg id="1">c</seg></ref></doc>
        </collection></dataset>"#;
    let json = r#"{"src_lang": "en", "tgt_lang": "cs_CZ", "src_text": "Q", "refs": {"refA": {"ref": "q"}}}
        {"src_lang": "en", "tgt_lang": "de_DE", "src_text": "A & B", "refs": {"refA": {"ref": "a"}, "refB": {"ref": "x"}}}
        {"src_lang": "en", "tgt_lang": "de_DE", "src_text": "C", "refs": {"refA": {"ref": "c"}}}"#;
    for path in [named(&folder, "a.xml", xml), named(&folder, "a.jsonl", json)] {
        for files in [PairFiles::Corpus(&path), PairFiles::Sides([&path, &path])] {
            assert_eq!(lines(TestTexts::of_pairs(files, &[], &choice("en de")).unwrap()), expected, "{path:?}");
            assert_refused(TestTexts::of_pairs(files, &[], &choice("")), &["languages", "cs"]);
        }
    }

    let plain = named(&folder, "plain.json", "a\nc\n");
    assert_eq!(lines(TestTexts::read(&[(Role::Translation, &plain)], &choice("")).unwrap()), expected[1..2]);

    let set = |tag: &str, documents: &[(&str, u32, &str)]| {
        let document = |(system, id, text): &(&str, u32, &str)| {
            format!("<DOC sysid=\"{system}\" docid={id}>\n<seg id=\"1\"> {text} </seg></DOC>\n")
        };
        named(
            &folder,
            &format!("{tag}.sgm"),
            format!("<{tag} setid=\"s\">\n{}</{tag}>", String::from_iter(documents.iter().map(document))),
        )
    };
    let system = set("tstset", &[("mine", 1, "A & B"), ("mine", 2, "C")]);
    let references = set("refset", &[("A", 2, "c"), ("A", 1, "a"), ("B", 1, "x")]);
    let read = TestTexts::read(&[(Role::Translation, &system), (Role::Reference, &references)], &choice(""));
    assert_eq!(lines(read.unwrap()), expected);
}
