//! Matrix products through cuBLASLt.

mod api;
mod pieces;

use std::{ffi::c_void, mem, ptr};

pub use api::find_cublas;
use api::{Api, Descriptor, NOT_SUPPORTED};
use cudarc::cublaslt::sys::{
    self, cublasComputeType_t::*, cublasLtMatmulDescAttributes_t::*, cublasLtMatmulPreferenceAttributes_t::*,
    cublasLtMatrixLayoutAttribute_t::*, cudaDataType_t::*,
};

use crate::{Address, Gpu, Result, Stream, handle::Handle};

type Layout = Descriptor<sys::cublasLtMatrixLayoutOpaque_t, sys::cublasLtMatrixLayoutAttribute_t>;
type Operation = Descriptor<sys::cublasLtMatmulDescOpaque_t, sys::cublasLtMatmulDescAttributes_t>;
type Preference =
    Descriptor<sys::cublasLtMatmulPreferenceOpaque_t, sys::cublasLtMatmulPreferenceAttributes_t>;

/// The largest batch that every kernel takes: the limit of a grid's third dimension.
const MAX_BATCH: usize = u16::MAX as usize;

/// The type of a product's matrices.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Element {
    /// Accumulated in `F32`.
    F16,
    /// Accumulated in `F32`.
    BF16,
    /// Never rounded to TF32.
    F32,
    /// Double precision.
    F64,
}

impl Element {
    fn describe(self) -> (sys::cudaDataType, usize) {
        match self {
            Element::F16 => (CUDA_R_16F, 2),
            Element::BF16 => (CUDA_R_16BF, 2),
            Element::F32 => (CUDA_R_32F, 4),
            Element::F64 => (CUDA_R_64F, 8),
        }
    }
}

/// How a batch of matrices lies in memory. Strides count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Matrix {
    /// From one row to the next.
    pub row_stride: usize,
    /// From one column to the next.
    pub column_stride: usize,
    /// From one matrix to the next; 0 repeats an input.
    pub batch_stride: usize,
    /// A number of bytes that divides the address of the first element.
    pub alignment: usize,
}

/// `out[m, n] = lhs[m, k] * rhs[k, n]` for each of a batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Gemm {
    /// The type of both factors.
    pub element: Element,
    /// The same, or `F32` for half floats.
    pub out_element: Element,
    pub batch: usize,
    pub m: usize,
    pub n: usize,
    pub k: usize,
    pub lhs: Matrix,
    pub rhs: Matrix,
    pub out: Matrix,
    /// Whether the product is added to a matrix that lies as `out` does.
    pub adds: bool,
    /// Whether a vector is added along the contiguous side of `out`.
    pub has_bias: bool,
}

/// Where the matrices of a [`Gemm`] start. Those that it lacks are ignored.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Operands {
    pub lhs: Address,
    pub rhs: Address,
    pub out: Address,
    /// It may be `out`, and is as aligned.
    pub addend: Address,
    /// A multiple of 16.
    pub bias: Address,
}

/// A matrix as cuBLASLt sees it: contiguous columns of `rows` elements, perhaps to be transposed.
#[derive(Clone, Copy)]
struct Stored {
    rows: usize,
    columns: usize,
    pitch: usize,
    transposed: bool,
    matrix: Matrix,
    element: Element,
}

impl Matrix {
    fn transposed(self) -> Matrix {
        Matrix { row_stride: self.column_stride, column_stride: self.row_stride, ..self }
    }

    fn stored(self, element: Element, rows: usize, columns: usize) -> Option<Stored> {
        let by_columns = |matrix: Matrix, rows: usize, columns: usize, transposed| {
            let pitch = if columns == 1 { rows } else { matrix.column_stride };
            let fits = (rows == 1 || matrix.row_stride == 1) && (rows..=i32::MAX as usize).contains(&pitch);
            fits.then_some(Stored { rows, columns, pitch, transposed, matrix, element })
        };
        // A vector can be read either way, and one long column is the faster.
        let ways =
            [by_columns(self.transposed(), columns, rows, true), by_columns(self, rows, columns, false)];
        ways.into_iter().flatten().max_by_key(|stored| stored.rows)
    }
}

impl Gemm {
    /// Whether BLAS can describe this product: no extent is 0 or huge, and each matrix has contiguous rows
    /// or columns that do not overlap. This needs no library.
    pub fn is_expressible(&self) -> bool {
        self.stored().is_some()
    }

    /// The three matrices, and whether the inputs changed places to make the output column-major.
    fn stored(&self) -> Option<([Stored; 3], bool)> {
        let Gemm { element, batch, m, n, k, lhs, rhs, out, .. } = *self;
        if ![m, n, k].iter().all(|extent| (1..=i32::MAX as usize).contains(extent))
            || !(1..=MAX_BATCH).contains(&batch)
        {
            return None;
        }
        let out = out.stored(self.out_element, m, n)?;
        Some(if out.transposed {
            ([rhs.transposed().stored(element, n, k)?, lhs.transposed().stored(element, k, m)?, out], true)
        } else {
            ([lhs.stored(element, m, k)?, rhs.stored(element, k, n)?, out], false)
        })
    }

    /// Chooses a kernel that needs at most `workspace_bytes`, if cuBLASLt has one. The choice is not timed,
    /// and the kernel gives the same bits on every run.
    pub fn plan(&self, gpu: &Gpu, workspace_bytes: usize) -> Result<Option<GemmPlan>> {
        let Some((stored, swapped)) = self.stored() else { return Ok(None) };
        let api = Api::get()?;
        let (handle, operation) = (api.handle(gpu)?, self.operation(api, &stored)?);
        let [a, b, c] = stored.map(|stored| self.layout(api, stored));
        let (a, b, c, preference) = (a?, b?, c?, self.preference(api, &stored, workspace_bytes)?);
        // SAFETY: zero is valid for every field.
        let (mut choice, mut found): (sys::cublasLtMatmulHeuristicResult_t, _) =
            (unsafe { mem::zeroed() }, 0);
        // SAFETY: the descriptors are alive, and there is room for the one result that is asked for.
        let status = unsafe {
            let (choose, preference) = (api.cublasLtMatmulAlgoGetHeuristic, preference.raw());
            choose(
                handle.raw(),
                operation.raw(),
                a.raw(),
                b.raw(),
                c.raw(),
                c.raw(),
                preference,
                1,
                &mut choice,
                &mut found,
            )
        };
        if status == NOT_SUPPORTED {
            return Ok(None);
        }
        api.check("cublasLtMatmulAlgoGetHeuristic", status)?;
        let element = self.element;
        Ok((found > 0).then_some(GemmPlan {
            handle,
            operation,
            layouts: [a, b, c],
            choice,
            element,
            swapped,
            adds: self.adds,
            has_bias: self.has_bias,
        }))
    }

    fn operation(&self, api: &Api, [a, b, _]: &[Stored; 3]) -> Result<Operation> {
        let (compute, scale) = match self.element {
            Element::F64 => (CUBLAS_COMPUTE_64F, CUDA_R_64F),
            _ => (CUBLAS_COMPUTE_32F, CUDA_R_32F),
        };
        // SAFETY: the arguments are plain values.
        let create = |out| unsafe { (api.cublasLtMatmulDescCreate)(out, compute, scale) };
        let operation =
            Operation::new(create, api.cublasLtMatmulDescSetAttribute, api.cublasLtMatmulDescDestroy)?;
        operation.set(CUBLASLT_MATMUL_DESC_TRANSA, i32::from(a.transposed))?;
        operation.set(CUBLASLT_MATMUL_DESC_TRANSB, i32::from(b.transposed))?;
        if self.has_bias {
            operation
                .set(CUBLASLT_MATMUL_DESC_EPILOGUE, sys::cublasLtEpilogue_t::CUBLASLT_EPILOGUE_BIAS as u32)?;
            // Choosing a kernel looks only at its alignment.
            operation.set::<Address>(CUBLASLT_MATMUL_DESC_BIAS_POINTER, 16)?;
        }
        Ok(operation)
    }

    fn layout(
        &self,
        api: &Api,
        Stored { rows, columns, pitch, matrix, element, .. }: Stored,
    ) -> Result<Layout> {
        let (element, _) = element.describe();
        // SAFETY: the arguments are plain values.
        let create = |out| unsafe {
            (api.cublasLtMatrixLayoutCreate)(out, element, rows as u64, columns as u64, pitch as i64)
        };
        let layout =
            Layout::new(create, api.cublasLtMatrixLayoutSetAttribute, api.cublasLtMatrixLayoutDestroy)?;
        if self.batch > 1 {
            layout.set(CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, self.batch as i32)?;
            layout.set(CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, matrix.batch_stride as i64)?;
        }
        Ok(layout)
    }

    fn preference(&self, api: &Api, [a, b, c]: &[Stored; 3], workspace_bytes: usize) -> Result<Preference> {
        // SAFETY: it has no other argument.
        let create = |out| unsafe { (api.cublasLtMatmulPreferenceCreate)(out) };
        let preference = Preference::new(
            create,
            api.cublasLtMatmulPreferenceSetAttribute,
            api.cublasLtMatmulPreferenceDestroy,
        )?;
        preference.set(CUBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES, workspace_bytes as u64)?;
        // The other ways to join a split sum round its parts to the output's type.
        let scheme = sys::cublasLtReductionScheme_t::CUBLASLT_REDUCTION_SCHEME_COMPUTE_TYPE;
        preference.set(CUBLASLT_MATMUL_PREF_REDUCTION_SCHEME_MASK, scheme as u32)?;
        for (attribute, stored) in [
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_A_BYTES, a),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_B_BYTES, b),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_C_BYTES, c),
            (CUBLASLT_MATMUL_PREF_MIN_ALIGNMENT_D_BYTES, c),
        ] {
            let steps = (stored.pitch | stored.matrix.batch_stride) * stored.element.describe().1;
            preference.set(attribute, 1u32 << (stored.matrix.alignment | steps | 256).trailing_zeros())?;
        }
        Ok(preference)
    }
}

/// A product and the kernel that was chosen for it.
pub struct GemmPlan {
    handle: Handle<sys::cublasLtContext>,
    operation: Operation,
    layouts: [Layout; 3],
    choice: sys::cublasLtMatmulHeuristicResult_t,
    element: Element,
    swapped: bool,
    adds: bool,
    has_bias: bool,
}

impl GemmPlan {
    /// The size of the workspace that it needs.
    pub fn workspace_bytes(&self) -> usize {
        self.choice.workspaceSize
    }

    /// Enqueues the product. The first run may load a kernel, so it must not be captured.
    ///
    /// # Safety
    /// The matrices must be as planned, on the planned GPU, and `out` must overlap no factor. `workspace`
    /// must be large enough, aligned to 256 bytes and not in use on another stream. All must outlive the work.
    pub unsafe fn launch(
        &self,
        stream: &Stream,
        Operands { lhs, rhs, out, addend, bias }: Operands,
        workspace: Address,
    ) -> Result {
        let (one, zero): (*const c_void, *const c_void) = match self.element {
            Element::F64 => (ptr::from_ref(&1f64).cast(), ptr::from_ref(&0f64).cast()),
            _ => (ptr::from_ref(&1f32).cast(), ptr::from_ref(&0f32).cast()),
        };
        let (kept, addend) = if self.adds { (one, addend) } else { (zero, out) };
        if self.has_bias {
            self.operation.set(CUBLASLT_MATMUL_DESC_BIAS_POINTER, bias)?;
        }
        let (first, second) = if self.swapped { (rhs, lhs) } else { (lhs, rhs) };
        let (api, stream, [a, b, c]) =
            (Api::get()?, stream.bind()?, self.layouts.each_ref().map(Layout::raw));
        // SAFETY: the descriptors are alive, and the caller vouches for the memory.
        #[rustfmt::skip]
        let status = unsafe {
            (api.cublasLtMatmul)(
                self.handle.raw(), self.operation.raw(), one, first, a, second, b, kept, addend, c, out, c,
                &self.choice.algo, workspace, self.workspace_bytes(), stream,
            )
        };
        api.check("cublasLtMatmul", status)
    }
}
