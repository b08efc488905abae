//! Each way to alias host memory from safe code is refused.

use std::{cell::Cell, rc::Rc};

use ndarray::ArrayViewMutD;

use crate::{
    Device, Launch, Tensor,
    backend::cpu::{
        grid::Grid,
        memory::{HostBlock, lend},
    },
    dtype::DType::{F32, F64},
    error::Result,
};

#[track_caller]
fn assert_refused<T>(result: Result<T>, words: &str) {
    let message = result.err().expect("it is refused").to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn a_kernel_cannot_borrow_what_it_writes_nor_write_what_it_borrows() -> Result {
    let block = HostBlock::new(32, &Rc::default())?;
    // The second overlaps the first, and the third only the second.
    let spans = [block.span(0, 4, F32)?, block.span(8, 4, F32)?, block.span(16, 4, F32)?];
    lend(&spans, |mut buffers| {
        let loan = buffers.loan(&[0]);
        let [written, replaced, apart] = [0, 1, 2].map(|buffer| loan.elements::<f32>(buffer).unwrap());
        assert_refused(written.slice((0, 3)), "right Borrow");
        assert_refused(replaced.slice((0, 3)), "right Borrow");
        assert_eq!(apart.slice((0, 3))?.len(), 4);
        // SAFETY: no other thread has the loan.
        unsafe {
            for elements in [replaced, apart] {
                assert_refused(elements.set(2, 1.0), "right Write");
                assert_refused(elements.store(&Grid::new(0, [(4, 1)]), &[1.0; 4]), "right Write");
            }
            written.set(2, 7.0)?;
        }
        assert_eq!(replaced.get(0)?, 7.0);
        assert_refused(buffers.input_and_output(0, 1), "overlaps");
        buffers.input_and_output(0, 2).map(drop)
    })
}

#[test]
fn spans_are_locked_while_any_are_lent() -> Result {
    let block = HostBlock::new(4, &Rc::default())?;
    let span = block.range(0, 4)?;
    lend(&[span], |_| {
        for result in [span.write(&[0]), span.read(&mut [0]), span.copy_from(span), lend(&[span], |_| Ok(()))]
        {
            assert_refused(result, "while it is lent");
        }
        Ok(())
    })?;
    span.write(&[0])
}

#[test]
fn a_span_is_aligned_wherever_its_block_starts() {
    let mut words = [0u64; 2];
    // SAFETY: the words outlive the block, and nothing else uses them.
    let block = unsafe { HostBlock::wrap(words.as_mut_ptr().cast::<u8>().wrapping_add(4), 12) };
    assert!(block.span(0, 3, F32).is_ok());
    assert_refused(block.span(0, 1, F64), "do not fit");
}

#[test]
fn a_function_on_the_host_cannot_run_a_step_over_the_scratch_space() {
    thread_local! {
        static INNER: Cell<Option<Box<dyn FnOnce() -> Result>>> = Cell::default();
    }
    let outcome = Launch::new("tp=1").device(Device::Cpu).run(|job| {
        let mut inner = job.step(|x: Tensor| x + 1.0);
        INNER.set(Some(Box::new(move || inner.run(1.0f32).map(drop))));
        let run_inner = |_: ArrayViewMutD<f32>| Ok(INNER.take().map_or(Ok(()), |inner| inner())?);
        job.step(move |x: Tensor| x.on_host(run_inner)).run(1.0f32)?;
        Ok(())
    });
    assert_refused(outcome, "a function on the host cannot run a step");
}
