//! The picture of a run's losses.

use serde::Deserialize;

const WIDTH: f64 = 800.0;
const HEIGHT: f64 = 450.0;
/// The room around the plot, for labels.
const MARGIN: f64 = 60.0;
/// A longer curve is drawn through the means of neighbouring steps.
const MOST_POINTS: usize = 2000;

/// What is drawn of a line of the metrics file.
#[derive(Deserialize)]
pub struct Point {
    pub step: u64,
    pub loss: Option<f64>,
    pub validation_loss: Option<f64>,
}

/// How every picture begins.
pub fn opening() -> String {
    format!(
        "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 {WIDTH} {HEIGHT}' font-family='sans-serif' font-size='13'>\n\
         <title>Loss by step</title>\n<rect width='100%' height='100%' fill='white'/>\n"
    )
}

/// An SVG image. Losses that are not finite are left out.
pub fn draw(points: &[Point]) -> String {
    let curves = [
        ("training", "#1f63b4", curve(points, |point| point.loss)),
        ("validation", "#d2601a", curve(points, |point| point.validation_loss)),
    ];
    let all = || curves.iter().flat_map(|curve| &curve.2);
    let across = Axis::over(all().map(|point| point.0).chain([0.0]), 1.0, [MARGIN, WIDTH - MARGIN / 2.0]);
    let up = Axis::over(all().map(|point| point.1), 1e-4, [HEIGHT - MARGIN, MARGIN / 2.0]);
    let ([left, right], [bottom, top]) = (across.ends, up.ends);

    let mut svg = opening();
    let rule = |path: String| format!("<path d='{path}' stroke='#ddd'/>\n");
    let label = |x: f64, y: f64, anchor: &str, colour: &str, text: &str| {
        format!("<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}' fill='{colour}'>{text}</text>\n")
    };
    for (x, text) in across.ticks() {
        svg +=
            &(rule(format!("M{x:.1} {top}V{bottom}")) + &label(x, bottom + 18.0, "middle", "black", &text));
    }
    for (y, text) in up.ticks() {
        svg +=
            &(rule(format!("M{left} {y:.1}H{right}")) + &label(left - 6.0, y + 4.0, "end", "black", &text));
    }
    svg += &label(left.midpoint(right), HEIGHT - 16.0, "middle", "black", "step");
    for ((name, colour, points), place) in curves.iter().filter(|curve| !curve.2.is_empty()).zip([0.0, 110.0])
    {
        let points: Vec<_> =
            points.iter().map(|&(x, y)| format!("{:.1},{:.1}", across.at(x), up.at(y))).collect();
        // Naming the first point twice makes a dot of a curve that has no other.
        let (first, rest) = (&points[0], points.join(" "));
        let style = format!(
            "fill='none' stroke='{colour}' stroke-width='2' stroke-linecap='round' stroke-linejoin='round'"
        );
        svg += &format!("<polyline points='{first} {rest}' {style}/>\n");
        svg += &label(left + place, top - 10.0, "start", colour, &format!("{name} loss"));
    }
    svg + "</svg>\n"
}

fn curve(points: &[Point], loss: fn(&Point) -> Option<f64>) -> Vec<(f64, f64)> {
    let finite = |point: &Point| Some((point.step as f64, loss(point).filter(|loss| loss.is_finite())?));
    let all: Vec<_> = points.iter().filter_map(finite).collect();
    let mean = |group: &[(f64, f64)]| {
        let count = group.len() as f64;
        group.iter().fold((0.0, 0.0), |sum, point| (sum.0 + point.0 / count, sum.1 + point.1 / count))
    };
    all.chunks(all.len().div_ceil(MOST_POINTS).max(1)).map(mean).collect()
}

/// A range that begins and ends at a tick, and where its ends are drawn.
struct Axis {
    first: f64,
    spacing: f64,
    intervals: f64,
    ends: [f64; 2],
}

impl Axis {
    /// Ticks lie 1, 2 or 5 times a power of ten apart, and no closer than `finest`.
    fn over(values: impl Iterator<Item = f64> + Clone, finest: f64, ends: [f64; 2]) -> Self {
        let [low, high] = [f64::min, f64::max].map(|pick| values.clone().reduce(pick).unwrap_or(0.0));
        let wanted = ((high - low) / 8.0).max(finest);
        let power = 10f64.powf(wanted.log10().floor());
        let spacing =
            [1.0, 2.0, 5.0].map(|factor| factor * power).into_iter().find(|&spacing| spacing >= wanted);
        let spacing = spacing.unwrap_or(10.0 * power);
        let first = (low / spacing).floor() * spacing;
        Axis { first, spacing, intervals: ((high - first) / spacing).ceil().clamp(1.0, 10.0), ends }
    }

    fn at(&self, value: f64) -> f64 {
        self.ends[0] + (value - self.first) / (self.spacing * self.intervals) * (self.ends[1] - self.ends[0])
    }

    fn ticks(&self) -> impl Iterator<Item = (f64, String)> {
        let decimals = (-self.spacing.log10().floor()).max(0.0) as usize;
        let values = (0..=self.intervals as u32).map(|tick| self.first + f64::from(tick) * self.spacing);
        values.map(move |value| (self.at(value), format!("{value:.decimals$}")))
    }
}
