// Written by fit_coefficients.py. Lowest power first; gamma.hpp defines S and H.
#pragma once

namespace fusedloss {

// (exp(f) - 1 - f) / f^2, on [-0.3467, 0.3467]
template <class T>
struct ExpFit;
template <>
struct ExpFit<float> {  // relative error 1.2e-07
  static constexpr double top[] = {0.49999999538136586, 0.16666577201262622, 0.041666862821046584,
                                   0.008363160840889334, 0.0013900526962741747};
  static constexpr double bottom[] = {1.0};
};
template <>
struct ExpFit<double> {  // relative error 2.0e-16
  static constexpr double top[] = {
      0.5000000000000001,    0.16666666666666644,    0.041666666666624226,   0.008333333333356662,
      0.0013888888917181622, 0.00019841269783334097, 2.4801521328704817e-05, 2.7557356926698515e-06,
      2.762007897689796e-07, 2.5067665832438373e-08};
  static constexpr double bottom[] = {1.0};
};

// (f - log(1 + f)) / f^2, on [-0.25, 0.5]
template <class T>
struct LogFit;
template <>
struct LogFit<float> {  // relative error 4.9e-08
  static constexpr double top[] = {0.4999999963345226,   -0.33333394645780184, 0.2500019415538322,
                                   -0.19993714689851994, 0.1664622826667898,   -0.1443355297651184,
                                   0.13132893401927515,  -0.10678679013708003, 0.04789002000109398};
  static constexpr double bottom[] = {1.0};
};
template <>
struct LogFit<double> {  // relative error 1.3e-16
  static constexpr double top[] = {0.5,
                                   1.1859806531454717,
                                   0.9830284716622978,
                                   0.3304325281489525,
                                   0.036993477826186526,
                                   9.086809986873336e-05,
                                   -3.4681936614671678e-06};
  static constexpr double bottom[] = {1.0,
                                      3.0386279729576136,
                                      3.4918089252963767,
                                      1.8694236866825893,
                                      0.4564828066389253,
                                      0.03935362884544565};
};

// lgamma(1 + x) / (x (x - 1)), on [0.0, 1.0]
template <class T>
struct LogFactorialFit;
template <>
struct LogFactorialFit<float> {  // relative error 3.3e-08
  static constexpr double top[] = {0.5772156456369116, 0.44157814781545635, 0.032078609954313136,
                                   -0.0016001026928464045};
  static constexpr double bottom[] = {1.0, 1.189897721291487, 0.29191687855643195};
};
template <>
struct LogFactorialFit<double> {  // relative error 1.8e-16
  static constexpr double top[] = {
      0.5772156649015328,   1.2670505308464426,     0.9575877488509932,    0.289559756477846,
      0.029705069772850534, 0.00035327995348825137, -5.361663559459372e-06};
  static constexpr double bottom[] = {1.0,
                                      2.6199945554612856,
                                      2.5028959210329225,
                                      1.059063458858653,
                                      0.19031075587233806,
                                      0.01085343781475174};
};

// x S(x) at u = 1 / x, on [0.0, 1.0]
template <class T>
struct StirlingFit;
template <>
struct StirlingFit<float> {  // relative error 5.2e-08
  static constexpr double top[] = {0.08333332979130458, 0.04447036800231425, 0.027341281207404193,
                                   -0.0015323881890757798};
  static constexpr double bottom[] = {1.0, 0.5336456449021759, 0.36136816295311197};
};
template <>
struct StirlingFit<double> {  // relative error 1.5e-16
  static constexpr double top[] = {0.08333333333333333, 0.42001130677164444, 1.2077166492985703,
                                   1.9673588252647776,  1.983103769687789,   1.1108626328867415,
                                   0.2934374280013937,  0.00876924843853462, -0.000172154136907051};
  static constexpr double bottom[] = {1.0,
                                      5.0401356812596605,
                                      14.525933124921918,
                                      23.77631042579117,
                                      24.271919193703297,
                                      14.074894178317,
                                      4.199109785718198,
                                      0.38400243309858834};
};

// -x^2 S'(x) at u = 1 / x, on [0.0, 1.0]
template <class T>
struct StirlingSlopeFit;
template <>
struct StirlingSlopeFit<float> {  // relative error 7.4e-08
  static constexpr double top[] = {0.08333333957156518, 0.0027421876278172883, 0.015747491350378576,
                                   -0.02699492311190118, 0.0026783552315560355};
  static constexpr double bottom[] = {1.0, 0.03291776416274545, 0.2886788744539243,
                                      -0.31783081812212616};
};
template <>
struct StirlingSlopeFit<double> {  // relative error 1.1e-17
  static constexpr double top[] = {0.08333333333333333,  0.7193608713619918, 3.1760102751960826,
                                   8.549076382958079,    14.900189817820136, 16.7789632118979,
                                   11.544997157772642,   4.177067490669687,  0.45959256582464947,
                                   0.0007187806424235125};
  static constexpr double bottom[] = {1.0,
                                      8.632330456343889,
                                      38.21212330235623,
                                      103.45214964082527,
                                      182.57587111156408,
                                      211.28170969915897,
                                      155.02793709969473,
                                      66.7581779212435,
                                      14.144817792106751,
                                      1.001134056545356};
};

// x^2 trigamma(x) - x at w = 1 / (1 + x), on [0.0, 1.0]
template <class T>
struct ShapeInformationFit;
template <>
struct ShapeInformationFit<float> {  // relative error 4.8e-08
  static constexpr double top[] = {0.5000000242457098, 0.01573780419414167, 0.40672717679762804,
                                   0.08366239085990738, 0.1156218500319333};
  static constexpr double bottom[] = {1.0, -0.30184899117135783, 0.5804797772339589,
                                      -0.18933946199905746, 0.03245797459076854};
};
template <>
struct ShapeInformationFit<double> {  // relative error 9.8e-17
  static constexpr double top[] = {0.49999999999999994, 3.8502038170693256, 15.374380183975475,
                                   37.68552272662086,   61.4755037541943,   69.56645354249311,
                                   58.14708164570008,   39.60876621621544,  22.61883575136582,
                                   8.331450418910421};
  static constexpr double bottom[] = {1.0,
                                      7.367074300805208,
                                      27.959735601039633,
                                      63.328775483950814,
                                      90.42361742202483,
                                      79.46294861804587,
                                      39.28527552618762,
                                      8.33069651970001,
                                      7.458479088732962e-05};
};

// (H(v) + log(v w) / 2) / w at w = 1 / (1 + v), on [0.0, 1.0]
template <class T>
struct HalfStepFit;
template <>
struct HalfStepFit<float> {  // relative error 1.2e-08
  static constexpr double top[] = {-0.2499999972976193, -1.1838329695705707, -2.1064834727525863,
                                   -1.5922244489975788, -0.05672042733156589};
  static constexpr double bottom[] = {1.0, 4.735328205141092, 8.592797560388266, 7.154109046342673,
                                      1.5003160901356174};
};
template <>
struct HalfStepFit<double> {  // relative error 1.0e-17
  static constexpr double top[] = {-0.25,
                                   -4.202677823600193,
                                   -35.097470215575996,
                                   -175.9923869447594,
                                   -565.0484326917243,
                                   -1163.1485454068536,
                                   -1474.276369586401,
                                   -1036.7112547911868,
                                   -315.56230587298563,
                                   -28.315508854408083,
                                   -0.16785780684136012};
  static constexpr double bottom[] = {1.0,
                                      16.81071129440075,
                                      140.55654752897883,
                                      706.7713329934826,
                                      2283.4198221282545,
                                      4767.027256172389,
                                      6250.171462170683,
                                      4810.197505746454,
                                      1929.2296101988431,
                                      331.75201161210623,
                                      16.19302870156595};
};

// -v H'(v) / w at w = 1 / (1 + v), on [0.0, 1.0]
template <class T>
struct HalfStepSlopeFit;
template <>
struct HalfStepSlopeFit<float> {  // relative error 2.0e-08
  static constexpr double top[] = {0.2500000046324256, 1.4431304503596971, 4.082341028779013,
                                   6.162136829083027, 4.677819565438426};
  static constexpr double bottom[] = {1.0, 4.772529592491957, 11.05631558732261, 11.719058529326094,
                                      4.682952678698966};
};
template <>
struct HalfStepSlopeFit<double> {  // relative error 1.2e-17
  static constexpr double top[] = {0.25,
                                   6.74481236122124,
                                   86.69741741900874,
                                   680.3409864420751,
                                   3548.6092215425892,
                                   12687.96158212957,
                                   31139.68055058739,
                                   51154.65569514288,
                                   52431.41565062375,
                                   26889.816043001458};
  static constexpr double bottom[] = {1.0,
                                      25.979249444884932,
                                      320.3104202311646,
                                      2388.563900811882,
                                      11659.707400249172,
                                      38082.99141999446,
                                      82130.24091956488,
                                      111238.8105133077,
                                      84514.92408075505,
                                      26889.816014140666};
};

// Student's Fisher information for log v, over w^2, on [0.0, 1.0]
template <class T>
struct DfInformationFit;
template <>
struct DfInformationFit<float> {  // relative error 3.9e-09
  static constexpr double top[] = {3.5000000116404957, 23.791108631669374, 68.59453950356966,
                                   100.24784088406756, 13.42591078760894,  -23.918077710440507};
  static constexpr double bottom[] = {1.0,
                                      8.511747405248714,
                                      31.04694153229975,
                                      62.26518963811752,
                                      59.069842916869,
                                      23.747601301879698};
};
template <>
struct DfInformationFit<double> {  // relative error 1.3e-17
  static constexpr double top[] = {3.5,
                                   75.54912093866784,
                                   862.6531467052109,
                                   6139.318216104609,
                                   29379.12819746489,
                                   95136.94595719148,
                                   203653.22135314136,
                                   263237.5841166401,
                                   155846.1512017103,
                                   -26568.082077443836,
                                   -32040.396360795374};
  static constexpr double bottom[] = {1.0,
                                      23.299748839619372,
                                      283.2718970694096,
                                      2173.6149603673534,
                                      11381.805946476947,
                                      41571.579238156766,
                                      105621.43277071098,
                                      181416.11450879104,
                                      198523.88803240014,
                                      122689.15663475353,
                                      32040.40913409157};
};

}  // namespace fusedloss
