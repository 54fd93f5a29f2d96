//! A tensor's elements as a slice.

use std::slice;

use tch::{Device, Kind, TchError, Tensor};
use ucc_rs::Element;

use crate::Error;

/// Evaluates `$body` with `$T` as the element type of a [`Dense`].
macro_rules! with_element {
    ($dense:ident, $T:ident => $body:expr) => {
        with_element!($dense, $T, $body; Uint8: u8, Int8: i8, Int16: i16, Int: i32, Int64: i64,
            Half: ucc_rs::f16, BFloat16: ucc_rs::bf16, Float: f32, Double: f64)
    };
    ($dense:ident, $T:ident, $body:expr; $($kind:ident: $type:ty),*) => {
        match $dense.kind() {
            $(tch::Kind::$kind => {
                type $T = $type;
                $body
            })*
            _ => unreachable!("Dense::of refuses other kinds"),
        }
    };
}
pub(crate) use with_element;

/// A contiguous tensor on the CPU. It shares the user's memory if that needs no copy.
pub(crate) struct Dense(Tensor);

impl Dense {
    pub(crate) fn of(tensor: &Tensor) -> Result<Self, TchError> {
        use Kind::{BFloat16, Double, Float, Half, Int, Int8, Int16, Int64, Uint8};
        if !tensor.defined() || tensor.is_sparse() || tensor.is_mkldnn() {
            return Err(TchError::Kind("it is undefined or not dense. Pass a dense one.".into()));
        }
        let kind = tensor.f_kind()?;
        if !matches!(kind, Uint8 | Int8 | Int16 | Int | Int64 | Half | BFloat16 | Float | Double) {
            return Err(TchError::Kind(format!("{kind:?}. Convert it to integers or floats.")));
        }
        let dense = tensor.f_detach()?.f_to_device(Device::Cpu)?.f_resolve_neg()?.f_contiguous()?;
        // Autograd's zeros have no memory, and memory from outside PyTorch can be misaligned.
        let address = dense.data_ptr().addr();
        if address != 0 && address.is_multiple_of(kind.elt_size_in_bytes()) {
            return Ok(Self(dense));
        }
        let mut copy = Tensor::f_zeros(dense.size(), (kind, Device::Cpu))?;
        copy.f_copy_(&dense)?;
        Ok(Self(copy))
    }

    /// For a tensor that the call writes.
    pub(crate) fn of_output(tensor: &Tensor) -> Result<Self, TchError> {
        let dense = Self::of(tensor)?;
        let repeats = |(size, stride): (i64, i64)| size > 1 && stride == 0;
        if dense.0.numel() > 0 && tensor.size().into_iter().zip(tensor.stride()).any(repeats) {
            return Err(TchError::Shape("it is an expanded view. Pass a copy.".into()));
        }
        Ok(dense)
    }

    pub(crate) fn kind(&self) -> Kind {
        self.0.kind()
    }

    /// A new one of the same kind.
    pub(crate) fn with_shape(&self, shape: &[i64]) -> Result<Self, TchError> {
        Tensor::f_zeros(shape, (self.kind(), Device::Cpu)).map(Self)
    }

    /// How many rows each of `ranks` ranks gets.
    pub(crate) fn rows_each(&self, ranks: usize) -> Result<i64, TchError> {
        let shape = self.0.size();
        let rows = shape.first().filter(|&&rows| rows % ranks as i64 == 0);
        let uneven = || format!("the rows of {shape:?} do not divide among {ranks} ranks. Pad it.");
        rows.map(|rows| rows / ranks as i64).ok_or_else(|| TchError::Shape(uneven()))
    }

    /// A new one with room for one rank's rows.
    pub(crate) fn part(&self, ranks: usize) -> Result<Self, TchError> {
        self.with_shape(&[&[self.rows_each(ranks)?], &self.0.size()[1..]].concat())
    }

    fn raw<T: Element>(&self) -> (*mut T, usize) {
        assert_eq!(size_of::<T>(), self.kind().elt_size_in_bytes());
        let len = self.0.numel();
        (if len == 0 { std::ptr::dangling_mut() } else { self.0.data_ptr().cast() }, len)
    }

    pub(crate) fn values<T: Element>(&self) -> &[T] {
        let (start, len) = self.raw();
        // SAFETY: the tensor keeps that many aligned elements, of which any bytes are valid.
        unsafe { slice::from_raw_parts(start, len) }
    }

    pub(crate) fn values_mut<T: Element>(&mut self) -> &mut [T] {
        let (start, len) = self.raw();
        // SAFETY: as above. This is a call's only tensor or a new one, so no other slice overlaps.
        unsafe { slice::from_raw_parts_mut(start, len) }
    }

    /// Copies the elements back into `tensor`, unless they are in its memory already.
    pub(crate) fn store(self, tensor: &mut Tensor) -> Result<(), Error> {
        if self.0.data_ptr() != tensor.data_ptr() {
            tensor.f_detach()?.f_copy_(&self.0)?;
        }
        Ok(())
    }

    /// As a tensor on the device of `other`.
    pub(crate) fn on_device_of(self, other: &Tensor) -> Result<Tensor, Error> {
        Ok(self.0.f_to_device(other.device())?)
    }
}
