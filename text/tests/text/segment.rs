use lockstep_text::Segmenter;

#[test]
fn sentences_end_at_neither_abbreviations_nor_numbers_and_keep_their_spacing() {
    for (language, text, expected) in [
        ("en", "  Dr. Smith paid $3.50.  Why?\r\n\r\n\tNo idea ", &["Dr. Smith paid $3.50.", "Why?", "No idea"][..]),
        ("deu_Latn", "Er kam z. B. am 3. Mai. Sie nicht.", &["Er kam z. B. am 3. Mai.", "Sie nicht."]),
        ("", "Ein Bus bzw. ein Zug kommt. Er hält.", &["Ein Bus bzw. ein Zug kommt.", "Er hält."]),
        ("zh", "我来了。你呢？好！", &["我来了。", "你呢？", "好！"]),
        (
            "en",
            "\"I came. I saw,\" he said. \"Go!\" she said.",
            &["\"I came.", "I saw,\" he said.", "\"Go!\" she said."],
        ),
        (
            "en",
            "It is 5\" wide. A man runs. That is 7\" wide.",
            &["It is 5\" wide.", "A man runs.", "That is 7\" wide."],
        ),
        ("en", "1. A man runs. 😀\n* * *", &["A man runs."]),
        ("en", &"A long day ends. ".repeat(500), &["A long day ends."; 500]),
        ("en", " \n", &[]),
    ] {
        let (sentences, spacing) = Segmenter::new(Some(language), false).split(text);
        assert_eq!(sentences, expected);
        assert_eq!(spacing.join(expected.iter().copied()), text);
    }
}

#[test]
fn a_spaced_script_gets_the_spaces_that_its_source_lacks() {
    let (_, spacing) = Segmenter::new(Some("zh"), false).split("我来了。你呢？");
    assert_eq!(spacing.join(["I came.", "And you?"]), "I came. And you?");
}

#[test]
fn each_sentence_gets_the_lines_tags() {
    let split = |has_tags, text| Segmenter::new(None, has_tags).split(text).0;
    assert_eq!(split(false, ">>deu<< I came. I saw."), [">>deu<< I came.", ">>deu<< I saw."]);
    assert_eq!(split(true, "<2de> I came. I saw."), ["<2de> I came.", "<2de> I saw."]);
    assert_eq!(split(false, "<b> I came. I saw."), ["<b> I came.", "I saw."]);
}

#[test]
fn no_text_is_lost() {
    let pieces = [
        ". ", ".", "?", "。", "\"", "“", "”", "(", ")", "'", " ", "\n", "\r", "\u{a0}", "Dr", "é", "İ", "ß", "1", "a",
        "A", "语", "…", "[1]", "।",
    ];
    let mut state = 1u64;
    let mut below = |limit: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (state >> 33) as usize % limit
    };
    for language in ["en", "de", "fr", "ru", "ja", "tr", "hi", "fi", "el", "th"].repeat(500) {
        let text = String::from_iter((0..below(25)).map(|_| pieces[below(pieces.len())]));
        let (sentences, spacing) = Segmenter::new(Some(language), false).split(&text);
        assert_eq!(spacing.join(sentences.iter().map(String::as_str)).replace(' ', ""), text.replace(' ', ""));
    }
}
