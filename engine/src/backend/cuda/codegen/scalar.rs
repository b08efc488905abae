//! Types, constants and elementwise ops in CUDA C++.

use crate::{
    dtype::DType,
    ir::graph::{
        op::ReduceOp,
        scalar::{MapOp, Scalar},
    },
};

/// The type of an element in memory.
pub(super) fn stored_type(dtype: DType) -> &'static str {
    match dtype {
        DType::Bool => "bool",
        DType::I32 => "int",
        DType::I64 => "i64",
        DType::F16 => "f16",
        DType::BF16 => "bf16",
        DType::F32 => "float",
        DType::F64 => "double",
    }
}

/// The type of a value in a register.
pub(super) fn held_type(dtype: DType) -> &'static str {
    stored_type(dtype.widened())
}

pub(super) fn constant(scalar: Scalar, dtype: DType) -> String {
    let float = scalar.to_f64();
    match (dtype.widened(), scalar) {
        (DType::F32, _) if (float as f32).is_normal() => format!("{:e}f", float as f32),
        (DType::F32, _) => format!("__uint_as_float({:#x}u)", (float as f32).to_bits()),
        (DType::F64, _) if float.is_normal() => format!("{float:e}"),
        (DType::F64, _) => format!("__longlong_as_double({:#x}ull)", float.to_bits()),
        (_, Scalar::Int(value)) => format!("({}){value:#x}ull", held_type(dtype)),
        (_, Scalar::Float(_)) => constant(Scalar::Int(float as i64), dtype),
    }
}

/// The result of a reduction over nothing.
pub(super) fn identity(op: ReduceOp, dtype: DType) -> String {
    let (least, most) = match dtype {
        DType::I32 => (Scalar::Int(i32::MIN.into()), Scalar::Int(i32::MAX.into())),
        DType::I64 => (Scalar::Int(i64::MIN), Scalar::Int(i64::MAX)),
        _ => (Scalar::float(f64::NEG_INFINITY), Scalar::float(f64::INFINITY)),
    };
    let scalar = match op {
        ReduceOp::Sum => Scalar::Int(0),
        ReduceOp::Max => least,
        ReduceOp::Min => most,
    };
    constant(scalar, dtype)
}

/// The function that combines two elements of a reduction.
pub(super) fn combiner(op: ReduceOp) -> &'static str {
    match op {
        ReduceOp::Sum => "add",
        ReduceOp::Max => "greater",
        ReduceOp::Min => "lesser",
    }
}

/// `value`, which is of the held type, rounded to `dtype`.
pub(super) fn rounded(value: &str, dtype: DType) -> String {
    if !dtype.is_half() { value.into() } else { format!("rounded<{}>({value})", stored_type(dtype)) }
}

/// `op` on named operands, of which the last has the type `from`, for a result of the type `to`.
/// The result is still to be [`rounded`].
pub(super) fn map(op: MapOp, operands: &[String], from: DType, to: DType) -> String {
    let [a, b, c] = [0, 1, 2].map(|i| operands.get(i).map_or("", String::as_str));
    let call = |function: &str| format!("{function}({})", operands.join(", "));
    let negated = format!("sub(({})0, {a})", held_type(from));
    let (unsigned, last_bit) = (if from == DType::I64 { "u64" } else { "unsigned" }, from.bytes() * 8 - 1);
    match op {
        MapOp::Neg if from.is_float() => format!("-{a}"),
        MapOp::Neg => negated,
        MapOp::Abs if from.is_float() => call("fabs"),
        MapOp::Abs => format!("{a} < 0 ? {negated} : {a}"),
        MapOp::Exp => call("exp"),
        MapOp::Log => call("log"),
        MapOp::Sqrt => call("sqrt"),
        MapOp::Sin => call("sin"),
        MapOp::Cos => call("cos"),
        MapOp::Tanh => call("tanh"),
        MapOp::Erf => call("erf"),
        MapOp::Floor => call("floor"),
        MapOp::Pow => call("pow"),
        MapOp::Cast if from == to => a.into(),
        MapOp::Cast => cast(a, from, to),
        MapOp::Bitcast => call(match to {
            DType::I32 => "__float_as_int",
            DType::I64 => "__double_as_longlong",
            DType::F64 => "__longlong_as_double",
            _ => "__int_as_float",
        }),
        MapOp::Unpack(code) => format!("unpack<Code::{code:?}>({a}, {b})"),
        MapOp::Add => call("add"),
        MapOp::Sub => call("sub"),
        MapOp::Mul => call("mul"),
        MapOp::Div if from.is_float() => format!("{a} / {b}"),
        MapOp::Div => call("floor_div"),
        MapOp::Max => call("greater"),
        MapOp::Min => call("lesser"),
        MapOp::Eq => format!("{a} == {b}"),
        MapOp::Lt => format!("{a} < {b}"),
        MapOp::Le => format!("{a} <= {b}"),
        MapOp::And => format!("{a} & {b}"),
        MapOp::Or => format!("{a} | {b}"),
        MapOp::Xor => format!("{a} ^ {b}"),
        MapOp::Shl => format!("({unsigned}){a} << ({b} & {last_bit})"),
        MapOp::Shr => format!("({unsigned}){a} >> ({b} & {last_bit})"),
        MapOp::Select => format!("{a} ? {b} : {c}"),
    }
}

/// `op` on `f32`, to within some millionths, where that is much quicker.
pub(super) fn approximate(op: MapOp, operands: &[String]) -> Option<String> {
    match op {
        MapOp::Exp => Some(format!("quick_exp({})", operands[0])),
        MapOp::Div => Some(format!("quick_quotient({}, {})", operands[0], operands[1])),
        _ => None,
    }
}

fn cast(value: &str, from: DType, to: DType) -> String {
    match to {
        DType::Bool => format!("{value} != 0"),
        DType::I32 | DType::I64 if from.is_float() => format!("saturate<{}>({value})", held_type(to)),
        DType::F16 | DType::BF16 if from.widened() != DType::F32 => format!("sticky({value})"),
        _ => format!("({}){value}", held_type(to)),
    }
}
