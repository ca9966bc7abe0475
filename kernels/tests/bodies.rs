//! Holds each fast body against its reference on awkward shapes, and demands the same bits from
//! every instruction set and thread count.

use candle_core::{DType, Device, Result, Tensor};
use half::{bf16, f16};
use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};
use rollflow_kernels::*;

const ACTIVATIONS: [Activation; 5] = [
    Activation::Relu,
    Activation::Silu,
    Activation::Gelu,
    Activation::GeluTanh,
    Activation::QuickGelu,
];

struct Random(ChaCha8Rng);

impl Random {
    fn new() -> Self {
        Self(ChaCha8Rng::seed_from_u64(7))
    }

    fn values(&mut self, count: usize, scale: f32) -> Vec<f32> {
        (0..count).map(|_| self.0.next_u32() as i32 as f32 / 2f32.powi(31) * scale).collect()
    }

    fn tensor(&mut self, shape: &[usize]) -> Tensor {
        Tensor::from_vec(self.values(shape.iter().product(), 2.0), shape, &Device::Cpu).unwrap()
    }

    fn matrix(&mut self, outputs: usize, inputs: usize, dtype: DType) -> Matrix {
        let values = self.values(outputs * inputs, (inputs as f32).sqrt().recip());
        let halves = values.iter().map(|&x| f16::from_f32(x)).collect::<Vec<_>>();
        let brains = values.iter().map(|&x| bf16::from_f32(x)).collect::<Vec<_>>();
        match dtype {
            DType::F16 => Matrix::from_rows(&halves, outputs, inputs),
            DType::BF16 => Matrix::from_rows(&brains, outputs, inputs),
            _ => Matrix::from_rows(&values, outputs, inputs),
        }
    }
}

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

fn bits(tensor: &Tensor) -> Vec<u32> {
    floats(tensor).into_iter().map(f32::to_bits).collect()
}

fn fast() -> Kernels {
    Kernels::Fast(Isa::best())
}

#[track_caller]
fn hold(tolerance: f32, operation: impl Fn(Kernels) -> Result<Tensor> + Sync) {
    let (expected, first) = (operation(Kernels::Reference).unwrap(), operation(fast()).unwrap());
    assert_eq!(first.dims(), expected.dims());
    for (at, (got, want)) in floats(&first).into_iter().zip(floats(&expected)).enumerate() {
        let close = (got - want).abs() <= tolerance * want.abs().max(1.0);
        assert!(close, "{got} is not {want}, at {at} of {:?}", first.dims());
    }
    for isa in Isa::available() {
        for threads in [1, 3] {
            let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
            let again = pool.install(|| operation(Kernels::Fast(isa))).unwrap();
            assert!(bits(&again) == bits(&first), "{} on {threads} threads differs", isa.name());
        }
    }
}

#[test]
fn the_expected_instruction_set_is_under_test() {
    let names: Vec<_> = Isa::available().into_iter().map(Isa::name).collect();
    assert_eq!(names.last(), Some(&"portable"));
    assert_eq!(names.contains(&"neon"), cfg!(target_arch = "aarch64"));
    #[cfg(target_arch = "x86_64")]
    assert_eq!(names.contains(&"avx2"), is_x86_feature_detected!("avx2"));
}

#[test]
fn packing_keeps_every_weight_in_place() {
    let (outputs, inputs) = (37, 19);
    let weights = Random::new().tensor(&[outputs, inputs]);
    let matrix = Matrix::from_rows(&floats(&weights), outputs, inputs);
    let identity = Tensor::eye(inputs, DType::F32, &Device::Cpu).unwrap();
    for kernels in [fast(), Kernels::Reference] {
        let product = kernels.linear(&identity, Linear::new(&matrix, None)).unwrap();
        assert_eq!(floats(&product.t().unwrap()), floats(&weights));
    }
}

#[test]
fn every_finite_16_bit_weight_widens_exactly() {
    let halves: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).filter(|x| x.is_finite()).collect();
    let brains: Vec<bf16> = (0..=u16::MAX).map(bf16::from_bits).filter(|x| x.is_finite()).collect();
    let cases: [(Matrix, Vec<f32>); 2] = [
        (Matrix::from_rows(&halves, halves.len(), 1), halves.iter().map(|x| x.to_f32()).collect()),
        (Matrix::from_rows(&brains, brains.len(), 1), brains.iter().map(|x| x.to_f32()).collect()),
    ];
    let one = Tensor::ones((1, 1), DType::F32, &Device::Cpu).unwrap();
    for (matrix, expected) in cases {
        for isa in Isa::available() {
            let widened = Kernels::Fast(isa).linear(&one, Linear::new(&matrix, None)).unwrap();
            assert!(floats(&widened) == expected, "{}", isa.name());
        }
    }
}

#[test]
fn linear() {
    let mut random = Random::new();
    let shapes = [(1, 1, 1), (1, 513, 17), (5, 7, 3), (11, 1030, 113), (23, 64, 130), (775, 9, 33)];
    for (case, (rows, inputs, outputs)) in shapes.into_iter().enumerate() {
        for dtype in [DType::F32, DType::F16, DType::BF16] {
            let weight = random.matrix(outputs, inputs, dtype);
            let x = random.tensor(&[rows, inputs + 3]).narrow(1, 2, inputs).unwrap();
            let (bias, residual) = (random.tensor(&[outputs]), random.tensor(&[rows, outputs]));
            let gates = random.tensor(&[3, 2 * outputs]).narrow(1, outputs, outputs).unwrap();
            let index: Vec<u32> = (0..rows as u32).map(|row| row * row % 3).collect();
            let fused = Linear {
                activation: ACTIVATIONS.get(case).copied(),
                gate: Some(Rows::indexed(&gates, &index)),
                residual: Some(Rows::each(&residual)),
                ..Linear::new(&weight, Some(&bias))
            };
            hold(5e-6, |kernels| kernels.linear(&x, Linear::new(&weight, None)));
            hold(5e-6, |kernels| kernels.linear(&x, fused));
        }
    }
}

#[test]
fn a_row_alone_has_the_bits_that_it_has_in_a_batch() {
    let mut random = Random::new();
    let (x, weight) = (random.tensor(&[23, 1100]), random.matrix(150, 1100, DType::BF16));
    let together = fast().linear(&x, Linear::new(&weight, None)).unwrap();
    for row in 0..23 {
        let alone = fast().linear(&x.narrow(0, row, 1).unwrap(), Linear::new(&weight, None));
        assert_eq!(bits(&alone.unwrap()), bits(&together.get(row).unwrap()));
    }
}

#[test]
fn activations_over_their_whole_range() {
    let sweep = (-2000..=2000).map(|step| step as f32 / 100.0);
    let x = Tensor::from_iter(sweep.chain([-1e6, -100.0, 100.0, 1e6]), &Device::Cpu).unwrap();
    for activation in ACTIVATIONS {
        hold(6e-7, |kernels| kernels.activate(&x, activation));
        let nan = Tensor::new(&[f32::NAN], &Device::Cpu).unwrap();
        assert!(floats(&fast().activate(&nan, activation).unwrap())[0].is_nan());
    }
}

#[test]
fn norms() {
    let mut random = Random::new();
    for (rows, width) in [(1, 1), (3, 15), (7, 64), (600, 49), (2, 1537)] {
        let x = (random.tensor(&[rows, width]) + 3.0).unwrap();
        let (weight, bias) = (random.tensor(&[width]), random.tensor(&[width]));
        let table = random.tensor(&[2, 2 * width]).chunk(2, 1).unwrap();
        let index: Vec<u32> = (0..rows as u32).map(|row| row % 2).collect();
        let [shift, scale] = [0, 1].map(|part| Rows::indexed(&table[part], &index));
        for kind in [NormKind::Layer, NormKind::Rms] {
            let plain = Norm { kind, eps: 1e-6, weight: None, bias: None, modulation: None };
            let affine = Norm { weight: Some(&weight), bias: Some(&bias), ..plain };
            let modulated = Norm { modulation: Some(Modulation { shift, scale }), ..plain };
            for op in [plain, affine, modulated] {
                hold(1e-5, |kernels| kernels.norm(&x, op));
            }
        }
    }
}

#[test]
fn group_norm_survives_a_large_mean() {
    let mut random = Random::new();
    for (pixels, channels, groups, mean) in [(1, 6, 2, 0.0), (300, 24, 1, 0.0), (999, 40, 8, 50.0)]
    {
        let x = (random.tensor(&[pixels, channels]) + mean).unwrap();
        let (weight, bias) = (random.tensor(&[channels]), random.tensor(&[channels]));
        let op = GroupNorm { groups, eps: 1e-6, weight: &weight, bias: &bias };
        hold(1e-5, |kernels| kernels.group_norm(&x, op));
    }
}

fn spans(lengths: &[usize]) -> Vec<Span> {
    let ends =
        (0..=lengths.len()).map(|count| lengths[..count].iter().sum()).collect::<Vec<usize>>();
    ends.windows(2).map(|ends| Span::from(ends[0]..ends[1])).collect()
}

#[test]
fn attention_with_masks_and_bias() {
    let mut random = Random::new();
    for (heads, width, lengths) in
        [(1, 1, [1, 2]), (3, 7, [17, 50]), (2, 64, [270, 5]), (1, 90, [33, 16])]
    {
        let rows = lengths.iter().sum();
        let [query, key, value] = [(); 3].map(|()| random.tensor(&[rows, heads * width]));
        let spans = spans(&lengths);
        let stream = Stream { query: Some(&query), key: &key, value: &value, spans: &spans };
        let bias = random.tensor(&[heads, 2 * lengths[0].max(lengths[1]) - 1]);
        let plain = Attention::new(heads, width);
        let biased = Attention { relative_bias: Some(&bias), ..plain };
        for op in [plain, biased, Attention { causal: true, ..plain }] {
            hold(5e-6, |kernels| Ok(kernels.attention(&[stream], op)?.remove(0)));
        }
    }
}

#[test]
fn joint_attention_with_shared_and_repeated_text() {
    let mut random = Random::new();
    let image = [(); 3].map(|()| random.tensor(&[250 + 9 + 60, 48]));
    let text = [(); 3].map(|()| random.tensor(&[20, 48]));
    let image_spans = spans(&[250, 9, 60]);
    let padded = Span { rows: 0..13, last_repeats: 256 };
    let text_spans = [padded.clone(), Span::from(13..20), padded];
    for text_query in [Some(&text[0]), None] {
        let streams = [
            Stream {
                query: Some(&image[0]),
                key: &image[1],
                value: &image[2],
                spans: &image_spans,
            },
            Stream { query: text_query, key: &text[1], value: &text[2], spans: &text_spans },
        ];
        hold(5e-6, |kernels| Tensor::cat(&kernels.attention(&streams, Attention::new(2, 24))?, 0));
    }
}

#[test]
fn convolution() {
    let mut random = Random::new();
    for (height, width, inputs, outputs) in
        [(1, 1, 2, 1), (5, 3, 4, 3), (7, 10, 34, 70), (37, 41, 6, 17)]
    {
        let x = random.tensor(&[height, width, inputs]);
        let (weight, bias) =
            (random.matrix(outputs, inputs * 9, DType::BF16), random.tensor(&[outputs]));
        let (scale, shift) = (random.tensor(&[inputs]), random.tensor(&[inputs]));
        let norm = Some(GroupNorm { groups: 1, eps: 1e-6, weight: &scale, bias: &shift });
        let residual = random.tensor(&[height, width, outputs]);
        let plain =
            Conv3x3 { weight: &weight, bias: &bias, norm: None, upsample: false, residual: None };
        let fused = Conv3x3 { norm, residual: Some(&residual), ..plain };
        for op in [plain, fused, Conv3x3 { upsample: true, ..plain }] {
            hold(3e-5, |kernels| kernels.conv3x3(&x, op));
        }
    }
}

#[test]
fn sampler_step() {
    let mut random = Random::new();
    let [latent, conditional, plain, skipped, history, other] =
        [(); 6].map(|()| random.tensor(&[3, 5, 7]));
    for outcome in [Outcome::Mean, Outcome::Drawn(&other, 0.3), Outcome::Given(&other)] {
        for round_to in [DType::F32, DType::BF16, DType::F16] {
            let op = Step {
                velocity: Guided {
                    conditional: &conditional,
                    unconditional: Some((&plain, 4.5)),
                    skipped: Some((&skipped, 2.8)),
                },
                latent_weight: 0.9,
                velocity_weight: -0.12,
                history: Some((&history, 0.05)),
                denoise_from: Some(0.7),
                outcome,
                round_to,
            };
            hold(1e-6, |kernels| {
                let step = kernels.step(&latent, op)?;
                let error = Tensor::full(step.squared_error as f32, latent.shape(), &Device::Cpu)?;
                Tensor::cat(&[step.next, step.mean, step.denoised.unwrap(), error], 0)
            });
        }
    }
}

#[test]
fn operands_that_do_not_fit_are_errors() {
    let mut random = Random::new();
    let (x, weight) = (random.tensor(&[2, 8]), random.matrix(8, 8, DType::F32));
    let op = Linear::new(&weight, None);
    assert!(fast().linear(&random.tensor(&[2, 9]), op).is_err());
    assert!(fast().linear(&x.to_dtype(DType::F16).unwrap(), op).is_err());
    assert!(fast().linear(&x, Linear { gate: Some(Rows::indexed(&x, &[0, 2])), ..op }).is_err());
    let stream = Stream { query: Some(&x), key: &x, value: &x, spans: &[Span::from(0..3)] };
    assert!(fast().attention(&[stream], Attention::new(2, 4)).is_err());
}
