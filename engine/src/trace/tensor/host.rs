//! Ops that run on the host, between the graphs of a step.

use std::{
    fmt::Display,
    io::{self, Write},
};

use ndarray::{ArrayD, ArrayViewMutD};

use crate::{
    dtype::with_dtype,
    element::Element,
    error::{Error, Result},
    ir::{
        callback::{Callback, HostShard},
        graph::op::Op,
    },
    trace::{build::op, handle::Tensor, record::with},
};

impl HostShard<'_> {
    pub fn values<T: Element>(&self) -> Result<ArrayD<T>> {
        ArrayD::from_shape_vec(self.shape, T::from_bytes(self.bytes)).map_err(Error::internal)
    }
}

impl Tensor {
    /// A copy of this tensor, as `function` leaves it. `T` must be the type of its elements.
    ///
    /// The function runs on the host of every rank, once in each call and in program order, even if nothing
    /// uses the result. It gets the whole tensor, and must do the same to it on all ranks; of a
    /// [local](Tensor::local) tensor it gets the rank's own. Its error ends the job.
    #[track_caller]
    pub fn on_host<T: Element>(
        self,
        function: impl Fn(ArrayViewMutD<T>) -> Result<(), Box<dyn std::error::Error + Send + Sync>>
        + Send
        + Sync
        + 'static,
    ) -> Tensor {
        op("on_host", &[self], || {
            ensure!(self.element()? == T::DTYPE, "the function takes {}", T::DTYPE);
            self.call_back(move |shard| {
                let mut values = shard.values()?;
                function(values.view_mut()).map_err(Error::new)?;
                shard.bytes.copy_from_slice(T::as_bytes(&values.into_raw_vec_and_offset().0));
                Ok(())
            })
        })
    }

    /// Prints `label` and this tensor's values in each call, to standard output on rank 0.
    #[track_caller]
    pub fn print(self, label: impl Display) {
        let label = label.to_string();
        let _copy = op("print", &[self], || {
            let print = with_dtype!(self.element()?, T => print::<T>);
            self.call_back(move |shard| print(&label, &shard))
        });
    }

    fn call_back(self, function: impl Fn(HostShard) -> Result + Send + Sync + 'static) -> Result<Tensor> {
        let number = with(|tracer| Ok(tracer.next_node()))?;
        self.derive(Op::Host(Callback::new(number, function)), self.extents()?)
    }
}

fn print<T: Element + Display>(label: &str, shard: &HostShard) -> Result {
    if shard.rank == 0 {
        // A reader that has gone away is no reason to stop the job.
        let _ = writeln!(io::stdout(), "{label}: {}", shard.values::<T>()?);
    }
    Ok(())
}
