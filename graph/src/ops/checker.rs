//! The vocabulary of shape rules.

use crate::dropout::Dropout;
use crate::{DType, Graph, Rows, Shape, ValueId};

/// The error says what is wrong; the caller adds where.
pub(crate) type Checked<T = ()> = Result<T, String>;

pub(crate) struct Checker<'a> {
    pub graph: &'a Graph,
}

impl Checker<'_> {
    pub fn shape(&self, id: ValueId) -> Shape {
        self.graph[id].shape
    }

    /// The type and shape of the operand from which the others' follow.
    pub fn float(&self, role: &str, id: ValueId) -> Checked<(DType, Shape)> {
        let value = &self.graph[id];
        self.require(value.dtype.is_float(), || format!("the {role} {} is not floating-point", value.name))?;
        Ok((value.dtype, value.shape))
    }

    /// An absent operand passes.
    pub fn expect(&self, role: &str, id: impl Into<Option<ValueId>>, dtype: DType, shape: Shape) -> Checked {
        let Some(value) = id.into().map(|id| &self.graph[id]) else { return Ok(()) };
        self.require((value.dtype, value.shape) == (dtype, shape), || {
            let found = self.graph.type_name(value.dtype, value.shape);
            let expected = self.graph.type_name(dtype, shape);
            format!("the {role} {} is {found}, expected {expected}", value.name)
        })
    }

    /// For an operand of a matmul in `dtype` that may also be fp32: a master weight, or sums left wide.
    pub fn expect_or_wide(&self, role: &str, id: ValueId, dtype: DType, shape: Shape) -> Checked {
        self.expect(role, id, DType::F32, shape).or_else(|_| self.expect(role, id, dtype, shape))
    }

    pub fn dropout(&self, dropout: Option<Dropout>, rows: Rows) -> Checked {
        let Some(Dropout { rate, keys, .. }) = dropout else { return Ok(()) };
        self.require(rate < 1.0, || format!("the dropout rate {rate} is not below 1"))?;
        self.expect("dropout keys", keys, DType::U32, rows.by(2))
    }

    pub fn logits(&self, id: ValueId, vocabulary: usize) -> Result<Shape, String> {
        let shape = self.shape(id);
        self.require(vocabulary <= shape.columns, || "the logits are narrower than the vocabulary".into())?;
        self.expect("logits", id, DType::F32, shape).map(|()| shape)
    }

    pub fn require(&self, holds: bool, problem: impl FnOnce() -> String) -> Checked {
        if holds { Ok(()) } else { Err(problem()) }
    }
}
