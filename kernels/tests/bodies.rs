//! Compares each CPU kernel with its reference, and demands the same bits from every instruction set
//! and thread count. `tools/check-cuda` runs the same cases on the CUDA kernels.

use candle_core::DType;
use half::{bf16, f16};
use rollflow_kernels::check::cases;
use rollflow_kernels::*;

fn floats(tensor: &Tensor) -> Vec<f32> {
    tensor.flatten_all().unwrap().to_vec1().unwrap()
}

fn fast() -> Kernels {
    Kernels::Fast(Isa::best())
}

#[test]
fn every_kernel_matches_its_reference() {
    for case in cases(&fast()) {
        let finding = case.check(&fast()).unwrap();
        assert!(finding.passes(), "{}: {finding:?}", case.name);
    }
}

#[test]
fn no_instruction_set_or_thread_count_changes_a_bit() {
    for case in cases(&fast()) {
        let mut first = None;
        for isa in Isa::available() {
            for threads in [1, 3] {
                let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build().unwrap();
                let bits = pool.install(|| case.bits(&Kernels::Fast(isa))).unwrap();
                let is_same = *first.get_or_insert_with(|| bits.clone()) == bits;
                assert!(is_same, "{}: {} on {threads} threads", case.name, isa.name());
            }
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
    let weights = fast().noise(0, &[outputs, inputs]).unwrap();
    let matrix = Matrix::from_rows(&floats(&weights), outputs, inputs);
    let identity = HostTensor::eye(inputs, DType::F32, &candle_core::Device::Cpu).unwrap().into();
    for kernels in [fast(), Kernels::Reference] {
        let output = kernels.linear(&identity, Linear::new(&matrix, None)).unwrap();
        assert_eq!(floats(&output.t().unwrap()), floats(&weights));
    }
}

#[test]
fn every_finite_16_bit_weight_widens_exactly() {
    let f16s: Vec<f16> = (0..=u16::MAX).map(f16::from_bits).filter(|x| x.is_finite()).collect();
    let bf16s: Vec<bf16> = (0..=u16::MAX).map(bf16::from_bits).filter(|x| x.is_finite()).collect();
    let cases: [(Matrix, Vec<f32>); 2] = [
        (Matrix::from_rows(&f16s, f16s.len(), 1), f16s.iter().map(|x| x.to_f32()).collect()),
        (Matrix::from_rows(&bf16s, bf16s.len(), 1), bf16s.iter().map(|x| x.to_f32()).collect()),
    ];
    let one = Tensor::from_vec(vec![1f32], (1, 1)).unwrap();
    for (matrix, expected) in cases {
        for isa in Isa::available() {
            let widened = Kernels::Fast(isa).linear(&one, Linear::new(&matrix, None)).unwrap();
            assert!(floats(&widened) == expected, "{}", isa.name());
        }
    }
}

#[test]
fn activations_pass_nan_on() {
    use Activation::*;
    let nan = Tensor::from_vec(vec![f32::NAN], (1, 1)).unwrap();
    for activation in [Relu, Silu, Gelu, GeluTanh, QuickGelu, Tanh] {
        assert!(floats(&fast().activate(&nan, activation).unwrap())[0].is_nan());
    }
}

#[test]
fn operands_that_do_not_fit_are_errors() {
    let (x, weight) = (fast().noise(0, &[2, 8]).unwrap(), Matrix::from_rows(&[0f32; 64], 8, 8));
    let op = Linear::new(&weight, None);
    assert!(fast().linear(&x.narrow(1, 0, 7).unwrap(), op).is_err());
    assert!(fast().linear(&x.to_dtype(DType::F16).unwrap(), op).is_err());
    assert!(fast().linear(&x, Linear { gate: Some(Rows::indexed(&x, &[0, 2])), ..op }).is_err());
    let stream = Stream { query: Some(&x), key: &x, value: &x, spans: &[Span::from(0..3)] };
    assert!(fast().attention(&[stream], Attention::new(2, 4)).is_err());
    let rope = Some(&x.narrow(1, 0, 3).unwrap());
    assert!(fast().norm(&x, Norm { rope, ..Norm::new(NormKind::Rms, 1e-6) }).is_err());
    assert!(fast().gather(&x, &[2]).is_err());
    assert!(fast().concat(&[&x, &x.t().unwrap()], 0).is_err());
}
