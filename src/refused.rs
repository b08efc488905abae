//! Misuse that the compiler refuses. Each case has a twin that compiles, so it fails for its own reason.

macro_rules! refused {
    ($($name:ident: $allowed:literal, $refused:literal;)*) => {$(
        #[doc = refused!("no_run", $allowed)]
        #[doc = refused!("compile_fail", $refused)]
        mod $name {}
    )*};
    ($mode:literal, $code:literal) => {
        concat!(
            "```", $mode, "\n",
            "use shardstep::*;\n",
            "#[derive(Tree)] struct Batch<T = Tensor> { x: T, y: T }\n",
            "fn case(job: &Job, mut a: Array, b: Array) -> Result {\n",
            "let mut add = job.step(|to: &mut Tensor, x: &Tensor| { *to = *to + *x; *to });\n",
            $code,
            "; Ok(()) }\n```",
        )
    };
}

refused! {
    a_view_after_the_next_call:
        "let y = add.run(&mut a, &b)?; add.run(&mut a, &b)?; y.shape()",
        "let y = add.view(&mut a, &b)?; add.run(&mut a, &b)?; y.shape()";
    a_cloned_view_after_the_next_call:
        "let y = add.view(&mut a, &b)?.copy()?; add.run(&mut a, &b)?; y.shape()",
        "let y = add.view(&mut a, &b)?.clone(); add.run(&mut a, &b)?; y.shape()";
    parameters_updated_between_the_passes:
        "let mut p = job.passes(|a: &Tensor, (): ()| *a); let (y, s) = p.forward(&a, ())?; p.backward(&s, &y)?; \
         add.run(&mut a, &b)?",
        "let mut p = job.passes(|a: &Tensor, (): ()| *a); let (y, s) = p.forward(&a, ())?; add.run(&mut a, &b)?; \
         p.backward(&s, &y)?";
    a_cloned_array: "b.copy()?", "Array::clone(&b)";
    one_array_updated_and_read: "add.run(&mut a, &b)?", "add.run(&mut a, &a)?";
    a_shared_array_updated: "add.run(&mut a, &b)?", "add.run(&a, &b)?";
    an_array_in_an_op: "job.step(|x: Tensor| x + x)", "job.step(move |x: Tensor| x + b)";
    a_captured_cell:
        "let n = 1; job.step(move |x: Tensor| x + n)",
        "let n = std::rc::Rc::new(std::cell::Cell::new(1)); job.step(move |x: Tensor| x + n.get())";
    a_borrowed_local: "let n = 1; job.step(move |x: Tensor| x + n)", "let n = 1; job.step(|x: Tensor| x + n)";
    reading_a_tensor: "b.item::<f32>()", "job.step(|x: Tensor| x.item::<f32>())";
    comparing_sizes: "job.step(|m: Dim, n: Dim| m.known() < n.known())", "job.step(|m: Dim, n: Dim| m < n)";
    a_missing_field:
        "job.step(|batch: Batch| batch.x).run(Batch { y: &b, x: &a })?",
        "job.step(|batch: Batch| batch.x).run(Batch { x: &a })?";
    a_doubled_field:
        "job.step(|batch: Batch| batch.x).run(Batch { x: &a, y: &a })?",
        "job.step(|batch: Batch| batch.x).run(Batch { x: &a, y: &a, x: &b })?";
    an_unknown_field:
        "job.step(|batch: Batch| batch.x).run(Batch { x: &a, y: &b })?",
        "job.step(|batch: Batch| batch.x).run(Batch { x: &a, y: &b, z: &b })?";
    a_shared_slice_updated: "add.run(a.slice_mut(0, 0..2, 1)?, &b)?", "add.run(a.slice(0, 0..2, 1)?, &b)?";
    an_array_read_while_its_slice_is_updated:
        "add.run(a.slice_mut(0, 0..2, 1)?, b.slice(0, 2..4, 1)?)?",
        "add.run(a.slice_mut(0, 0..2, 1)?, a.slice(0, 2..4, 1)?)?";
    an_array_entering_a_rank:
        "let ranks = b.shape().len(); launch(\"tp=2\", |_| Ok(ranks))?",
        "launch(\"tp=2\", |_| Ok(b.shape().len()))?";
    an_array_leaving_a_rank:
        "launch(\"tp=2\", |job| Ok(job.step(|x: Tensor| x).run(1)?.item::<i32>()?))?",
        "launch(\"tp=2\", |job| Ok(job.step(|x: Tensor| x).run(1)?))?";
}
