//! Views of row-major matrices of any float type. A mutable one splits into disjoint blocks for threads to fill.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use lockstep_graph::DType;

use super::pool::LINE;

/// Part of a row, in its stored type.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub bytes: &'a [u8],
    pub dtype: DType,
}

pub struct RowMut<'a> {
    pub bytes: &'a mut [u8],
    pub dtype: DType,
}

#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    start: *const u8,
    /// The bytes from one row to the next.
    stride: usize,
    dtype: DType,
    rows: usize,
    columns: usize,
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: it stands for a shared reference to plain bytes.
unsafe impl Send for Matrix<'_> {}
// SAFETY: as above.
unsafe impl Sync for Matrix<'_> {}

impl<'a> Matrix<'a> {
    pub fn new<T: Pod>(memory: &'a [T], dtype: DType, rows: usize, columns: usize) -> Self {
        let stride = columns * dtype.bytes();
        assert!(rows * stride <= size_of_val(memory));
        Self { start: memory.as_ptr().cast(), stride, dtype, rows, columns, memory: PhantomData }
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn stride_bytes(&self) -> usize {
        self.stride
    }

    #[inline]
    pub fn block(self, rows: Range<usize>, columns: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows);
        assert!(columns.start <= columns.end && columns.end <= self.columns);
        let start = self.start.wrapping_add(rows.start * self.stride + columns.start * self.dtype.bytes());
        Self { start, rows: rows.len(), columns: columns.len(), ..self }
    }

    pub fn rows_in(self, rows: Range<usize>) -> Self {
        self.block(rows, 0..self.columns)
    }

    pub fn columns_in(self, columns: Range<usize>) -> Self {
        self.block(0..self.rows, columns)
    }

    #[inline(always)]
    pub fn row(&self, row: usize) -> Row<'a> {
        self.piece(row, 0, self.columns)
    }

    /// Some columns of a row.
    #[inline(always)]
    pub fn piece(&self, row: usize, first: usize, length: usize) -> Row<'a> {
        let (start, length) = self.extent(row, first, length);
        // SAFETY: the piece lies in the memory that `new` was lent.
        Row { bytes: unsafe { std::slice::from_raw_parts(start, length) }, dtype: self.dtype }
    }

    /// The rows as 32-bit words, if each is aligned and a whole multiple of `unit` words.
    #[inline]
    pub fn words(&self, unit: usize) -> Option<Words<'a>> {
        let bytes = self.columns * self.dtype.bytes();
        let is_whole = (self.start.addr() | self.stride | bytes).is_multiple_of(size_of::<f32>()) && self.rows > 0;
        let stride = self.stride / size_of::<f32>();
        let words = bytes / size_of::<f32>();
        (is_whole && words.is_multiple_of(unit)).then_some(Words {
            start: self.start.cast(),
            strides: [stride, 1],
            size: [self.rows, words],
            memory: PhantomData,
        })
    }

    /// An element's address, unchecked and so only good for a prefetch.
    #[inline(always)]
    pub fn address(&self, row: usize, column: usize) -> *const u8 {
        self.start.wrapping_add(row * self.stride + column * self.dtype.bytes())
    }

    #[inline(always)]
    fn extent(&self, row: usize, first: usize, length: usize) -> (*const u8, usize) {
        assert!(row < self.rows && first + length <= self.columns);
        (self.address(row, first), length * self.dtype.bytes())
    }
}

/// An operand of a matmul, where it lies: rows and columns of words, with a stride for each.
#[derive(Clone, Copy)]
pub struct Words<'a> {
    start: *const f32,
    strides: [usize; 2],
    size: [usize; 2],
    memory: PhantomData<&'a [f32]>,
}

impl<'a> Words<'a> {
    #[inline]
    pub fn new(words: &'a [f32], size: [usize; 2], strides: [usize; 2]) -> Self {
        assert!((size[0] - 1) * strides[0] + (size[1] - 1) * strides[1] < words.len());
        Self { start: words.as_ptr(), strides, size, memory: PhantomData }
    }

    #[inline]
    pub fn transposed(self) -> Self {
        Self { strides: [self.strides[1], self.strides[0]], size: [self.size[1], self.size[0]], ..self }
    }

    /// Its words must lie side by side.
    #[inline(always)]
    pub fn row(self, row: usize) -> &'a [f32] {
        assert!(row < self.size[0] && self.strides[1] == 1);
        // SAFETY: the row lies within the size.
        unsafe { std::slice::from_raw_parts(self.start.add(row * self.strides[0]), self.size[1]) }
    }

    /// The words of a row from `first` on, which must lie side by side.
    #[inline(always)]
    pub fn line(self, row: usize, first: usize) -> [f32; LINE] {
        assert!(row < self.size[0] && first + LINE <= self.size[1] && self.strides[1] == 1);
        // SAFETY: the line lies within the size.
        unsafe { self.start.add(row * self.strides[0] + first).cast::<[f32; LINE]>().read() }
    }

    /// The first word, the size and the strides. Every word that they reach may be read.
    #[inline(always)]
    pub fn parts(self) -> (*const f32, [usize; 2], [usize; 2]) {
        (self.start, self.size, self.strides)
    }
}

pub struct MatrixMut<'a> {
    view: Matrix<'a>,
    /// Where this block lies in the matrix that it was split from.
    first_row: usize,
    first_column: usize,
}

impl<'a> MatrixMut<'a> {
    pub fn new<T: Pod>(memory: &'a mut [T], dtype: DType, rows: usize, columns: usize) -> Self {
        let start = memory.as_mut_ptr().cast_const().cast();
        let view = Matrix { start, memory: PhantomData, ..Matrix::new(memory, dtype, rows, columns) };
        Self { view, first_row: 0, first_column: 0 }
    }

    pub fn view(&self) -> Matrix<'_> {
        self.view
    }

    /// The rows of the whole matrix that this block covers.
    pub fn row_range(&self) -> Range<usize> {
        self.first_row..self.first_row + self.view.rows
    }

    pub fn column_range(&self) -> Range<usize> {
        self.first_column..self.first_column + self.view.columns
    }

    /// `row` counts from the top of the block.
    #[inline(always)]
    pub fn row_mut(&mut self, row: usize) -> RowMut<'_> {
        self.piece_mut(row, 0, self.view.columns)
    }

    #[inline(always)]
    pub fn piece_mut(&mut self, row: usize, first: usize, length: usize) -> RowMut<'_> {
        let (start, length) = self.view.extent(row, first, length);
        // SAFETY: the piece lies in the memory that `new` was lent exclusively, and no other block covers it.
        RowMut { bytes: unsafe { std::slice::from_raw_parts_mut(start.cast_mut(), length) }, dtype: self.view.dtype }
    }

    pub fn fill_zero(&mut self) {
        (0..self.view.rows).for_each(|row| self.row_mut(row).bytes.fill(0));
    }

    /// A shorter loan, as a matrix of its own.
    pub fn lend(&mut self) -> MatrixMut<'_> {
        self.block_mut(0..self.view.rows, 0..self.view.columns)
    }

    /// A shorter loan of a block, as a matrix of its own.
    pub fn block_mut(&mut self, rows: Range<usize>, columns: Range<usize>) -> MatrixMut<'_> {
        MatrixMut { view: self.view.block(rows, columns), first_row: 0, first_column: 0 }
    }

    /// Takes the top `rows` rows away, or all if there are fewer.
    pub fn split_off_rows(&mut self, rows: usize) -> Self {
        let rows = rows.min(self.view.rows);
        let all = self.view.rows;
        let top = Self { view: self.view.rows_in(0..rows), ..*self };
        self.view = self.view.rows_in(rows..all);
        self.first_row += rows;
        top
    }

    /// Takes the left `columns` away.
    pub fn split_off_columns(&mut self, columns: usize) -> Self {
        let left = Self { view: self.view.columns_in(0..columns), ..*self };
        self.view = self.view.columns_in(columns..self.view.columns);
        self.first_column += columns;
        left
    }

    /// A band of a square matrix, without the columns past its last row's.
    pub fn up_to_diagonal(self) -> Self {
        Self { view: self.view.columns_in(0..self.row_range().end), ..self }
    }

    pub fn bands(self, rows: usize) -> impl Iterator<Item = Self> + Send {
        let columns = self.view.columns;
        self.blocks(rows, columns)
    }

    /// Blocks of at most `rows` by `columns`, band after band.
    pub fn blocks(self, rows: usize, columns: usize) -> impl Iterator<Item = Self> + Send {
        let Self { view, first_row, first_column } = self;
        let across = view.columns.div_ceil(columns);
        (0..view.rows.div_ceil(rows) * across).map(move |block| {
            let top = block / across * rows;
            let left = block % across * columns;
            let view = view.block(top..view.rows.min(top + rows), left..view.columns.min(left + columns));
            Self { view, first_row: first_row + top, first_column: first_column + left }
        })
    }
}

/// `0..length` in runs of at most `size`.
pub fn runs(length: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
    (0..length).step_by(size).map(move |start| start..length.min(start + size))
}
