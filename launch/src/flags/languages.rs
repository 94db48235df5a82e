//! The flags that tell a model what its text is.

use clap::Args;
use lockstep_spec::Languages;
use lockstep_text::SideChoice;

/// The flags that change a source's text, and so make no sense with `--ids`.
pub const FOR_TEXT: [&str; 2] = ["source_lang", "source_prefix"];

#[derive(Args, Clone)]
#[command(next_help_heading = "Languages")]
pub struct LanguageFlags {
    /// The source's language, such as en or eng_Latn, for a multilingual model or file [default: the one it was fine-tuned on]
    #[arg(long, value_name = "CODE")]
    pub source_lang: Option<String>,
    /// The target's language, for a multilingual model or file [default: the one it was fine-tuned on]
    #[arg(long, value_name = "CODE")]
    pub target_lang: Option<String>,
    /// Goes before each source, such as 'translate English to German: ' [default: the one it was fine-tuned with]
    #[arg(long, value_name = "TEXT")]
    pub source_prefix: Option<String>,
}

impl LanguageFlags {
    pub fn languages(&self) -> Languages {
        Languages {
            source: self.source_lang.clone(),
            target: self.target_lang.clone(),
            prefix: self.source_prefix.clone(),
        }
    }
}

#[derive(Args, Clone)]
#[command(next_help_heading = "Languages")]
pub struct ColumnFlags {
    /// The source's and the target's column of a corpus: names, languages, dotted paths or numbers from 1. Give one pair, or one for each --corpus and then each --bleu-corpus file
    #[arg(long, value_name = "COLUMN", num_args = 1..)]
    pub columns: Vec<String>,
}

impl ColumnFlags {
    pub fn sides(&self, languages: &LanguageFlags) -> SideChoice {
        self.sides_in([languages.source_lang.clone(), languages.target_lang.clone()])
    }

    pub fn sides_in(&self, languages: [Option<String>; 2]) -> SideChoice {
        match self.columns.as_chunks().0 {
            [for_all] => SideChoice { columns: Some(for_all.clone()), languages, ..SideChoice::default() },
            by_file => SideChoice { columns: None, languages, columns_by_file: by_file.to_vec() },
        }
    }
}
