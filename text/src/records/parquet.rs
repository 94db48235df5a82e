//! Parquet, read a column and a page at a time. A column is named by its dotted path, such as `translation.en`.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, BufRead, BufReader, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use bytes::Bytes;
use parquet::basic::Type;
use parquet::column::reader::{ColumnReaderImpl, get_typed_column_reader};
use parquet::data_type::{ByteArray, ByteArrayType};
use parquet::errors::ParquetError;
use parquet::file::reader::{ChunkReader, FileReader, Length, SerializedFileReader};
use parquet::schema::types::ColumnDescriptor;

use super::language_fields::{LanguageFilter, language_fields};
use super::sides::{Fields, SideChoice};
use super::{Reader, Record, bad_record, too_long};
use crate::format::{decompressed, read_error};
use crate::panics::caught;
use crate::{Error, LineReader, MAX_LINE_BYTES};

const MAGIC: &[u8; 4] = b"PAR1";
/// Few, since each keeps its page in memory.
const ROWS_AT_ONCE: usize = 64;
/// Writers aim at 1 MiB, and DuckDB at up to 100.
const MOST_PAGE_MEBIBYTES: u64 = 128;

pub(super) struct Parquet {
    name: String,
    file: SerializedFileReader<CheckedFile>,
    /// The source's, the targets', and then those that name languages.
    indices: Vec<usize>,
    /// Where in `indices` each side's language is.
    language_places: [Option<usize>; 2],
    languages: LanguageFilter,
    layout: String,
    columns: Vec<Column>,
    next_group: usize,
    row: u64,
}

/// A column of the present row group.
struct Column {
    reader: ColumnReaderImpl<ByteArrayType>,
    /// The definition level of a value that is not null.
    defined: i16,
    values: VecDeque<Option<ByteArray>>,
}

impl Parquet {
    pub fn open(path: &Path, choice: &SideChoice) -> Result<Self, Error> {
        let name = LineReader::name_of(path);
        let file = CheckedFile(seekable(path, &name)?);
        let file = guarded(&name, || SerializedFileReader::new(file))?;
        let columns = file.metadata().file_metadata().schema_descr().columns();
        let is_text =
            |column: &ColumnDescriptor| column.physical_type() == Type::BYTE_ARRAY && column.max_rep_level() == 0;
        let names = columns.iter().map(|column| if is_text(column) { column.path().string() } else { String::new() });
        let names = Vec::from_iter(names);
        if names.iter().filter(|name| !name.is_empty()).count() < 2 && columns.iter().any(|it| it.max_rep_level() > 0) {
            return Err(Error::BadFile(format!(
                "{name} has its text in lists or maps, which are not read; write it with a column for each language"
            )));
        }
        // Hugging Face sorts the languages of a `translation` by name.
        let is_ordered = !names.iter().any(|name| name.contains('.'));
        let indices =
            Fields::new(&names).sides(choice, is_ordered).map(|sides| [vec![sides.source], sides.targets].concat());
        let indices = indices.filter(|indices| indices.iter().all(|&index| !names[index].is_empty()));
        let mut indices = indices
            .ok_or_else(|| choice.unclear(&name, "text columns", names.iter().filter(|name| !name.is_empty())))?;
        let layout = format!("columns `{}` and `{}`", names[indices[0]], names[indices[1]]);
        let language_places = language_fields(&names).map(|index| {
            indices.push(index?);
            Some(indices.len() - 1)
        });
        let languages = LanguageFilter::new(&name, choice);
        Ok(Self { name, file, indices, language_places, languages, layout, columns: Vec::new(), next_group: 0, row: 0 })
    }

    fn next_row(&mut self) -> Result<Option<Vec<Option<ByteArray>>>, ParquetError> {
        loop {
            let values = self.columns.iter_mut().map(Column::next).collect::<Result<Vec<_>, _>>()?;
            if values.iter().any(Option::is_some) {
                let row = values.into_iter().collect::<Option<_>>();
                return row.map(Some).ok_or_else(|| ParquetError::General("its columns differ in length".into()));
            }
            if self.next_group == self.file.num_row_groups() {
                return Ok(None);
            }
            let group = self.file.get_row_group(self.next_group)?;
            let column = |&index: &usize| {
                let defined = group.metadata().column(index).column_descr().max_def_level();
                let reader = get_typed_column_reader::<ByteArrayType>(group.get_column_reader(index)?);
                Ok(Column { reader, defined, values: VecDeque::new() })
            };
            self.columns = self.indices.iter().map(column).collect::<Result<_, ParquetError>>()?;
            self.next_group += 1;
        }
    }
}

impl Reader for Parquet {
    fn layout(&self) -> Option<String> {
        Some(self.layout.clone())
    }

    fn next_record(&mut self) -> Result<Option<Record>, Error> {
        let Some(values) = guarded(&self.name.clone(), || self.next_row())? else {
            return self.languages.finish().map(|()| None);
        };
        self.row += 1;
        let text = |value: Option<ByteArray>| match value.as_ref().map_or(&[][..], ByteArray::data) {
            bytes if bytes.len() > MAX_LINE_BYTES => Err(too_long(&self.name, self.row)),
            bytes => String::from_utf8(bytes.into())
                .map_err(|_| bad_record(&self.name, self.row, "the text is not valid UTF-8; convert it")),
        };
        let mut targets = values.into_iter().map(text).collect::<Result<Vec<_>, _>>()?;
        if !self.languages.wants(self.language_places.map(|place| Some(targets[place?].as_str())))? {
            return Ok(Some(Record::untranslated(self.row)));
        }
        targets.truncate(targets.len() - self.language_places.iter().flatten().count());
        Ok(Some(Record { line: self.row, source: targets.remove(0), targets }))
    }
}

impl Column {
    /// `Some(None)` for a null.
    fn next(&mut self) -> Result<Option<Option<ByteArray>>, ParquetError> {
        if self.values.is_empty() {
            let mut levels = Vec::new();
            let mut present = Vec::new();
            let (rows, ..) = self.reader.read_records(ROWS_AT_ONCE, Some(&mut levels), None, &mut present)?;
            levels.resize(rows, self.defined);
            let mut present = present.into_iter();
            self.values.extend(levels.iter().map(|&level| (level == self.defined).then(|| present.next()).flatten()));
        }
        Ok(self.values.pop_front())
    }
}

/// The decoder panics on some damaged pages.
fn guarded<T>(file: &str, read: impl FnOnce() -> Result<T, ParquetError>) -> Result<T, Error> {
    caught(read).unwrap_or_else(|| Err(ParquetError::General("a page is damaged".into()))).map_err(|cause| {
        Error::BadFile(format!(
            "{file} cannot be read as Parquet ({cause}); download it again, or write it with Snappy, gzip, zstd or LZ4"
        ))
    })
}

/// Parquet is read from its end, so a pipe or a compressed file is first copied.
fn seekable(path: &Path, name: &str) -> Result<File, Error> {
    let file = File::open(path).map_err(Error::reading(path))?;
    let mut start = [0; MAGIC.len()];
    if file.read_exact_at(&mut start, 0).is_ok() && start == *MAGIC {
        return Ok(file);
    }
    let mut stream = decompressed(file, name)?;
    stream.read_exact(&mut start).ok().filter(|()| start == *MAGIC).ok_or_else(|| {
        Error::BadFile(format!(
            "{name} does not start as Parquet does; check that it was downloaded whole, and not as a link"
        ))
    })?;
    let mut copy = tempfile::tempfile().map_err(Error::writing(&std::env::temp_dir()))?;
    io::copy(&mut MAGIC.chain(stream), &mut copy).map_err(|cause| read_error(name, cause))?;
    Ok(copy)
}

/// Refuses sizes for which the reader would allocate at once.
struct CheckedFile(File);

impl Length for CheckedFile {
    fn len(&self) -> u64 {
        Length::len(&self.0)
    }
}

impl ChunkReader for CheckedFile {
    type T = BufReader<File>;

    /// A page's header is read this way. In Thrift's compact form, it starts with its type and its uncompressed size.
    fn get_read(&self, start: u64) -> Result<Self::T, ParquetError> {
        const NEXT_I32_FIELD: u8 = 0x15;
        let mut reader = self.0.get_read(start)?;
        if let [NEXT_I32_FIELD, _, NEXT_I32_FIELD, size @ ..] = reader.fill_buf()?
            && prost::encoding::decode_varint(&mut { size }).is_ok_and(|zigzag| zigzag >> 1 > MOST_PAGE_MEBIBYTES << 20)
        {
            return Err(ParquetError::General(format!("a page is over the limit of {MOST_PAGE_MEBIBYTES} MiB")));
        }
        Ok(reader)
    }

    fn get_bytes(&self, start: u64, length: usize) -> Result<Bytes, ParquetError> {
        if start.saturating_add(length as u64) > self.len() {
            return Err(ParquetError::EOF("it ends too soon".into()));
        }
        self.0.get_bytes(start, length)
    }
}
