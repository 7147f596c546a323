// Outline one frame with OpenCV and ONNX Runtime alone. reference.py is the same program in Python.
//
// Usage: reference MODEL.onnx FRAME MASK.png [FRAME MASK.png ...]
//
// MODEL.onnx comes from `endolens export MODEL --end-to-end`. Its graph resizes, thresholds and drops the regions of
// low confidence, so this program only crops to the field of view. Each crop is printed as `x0 y0 x1 y1`. With several
// classes, the mask has one frame's height for each, from top to bottom.

#include <onnxruntime_cxx_api.h>

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <iostream>
#include <opencv2/imgcodecs.hpp>
#include <opencv2/imgproc.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

constexpr int GRID_SIZE = 144, MAX_MARGIN_LEVEL = 48, MARGIN_NOISE = 8;

// Apply a cv::MORPH_* `operation` with a square kernel.
cv::Mat apply_morphology(const cv::Mat& plane, int operation, int kernel_size) {
    cv::Mat result;
    cv::morphologyEx(plane, result, operation, cv::Mat::ones(kernel_size, kernel_size, CV_8U));
    return result;
}

// Return the blank border cell at the 80th percentile of `level`, or nothing if there are few.
std::optional<cv::Point> find_margin_cell(const cv::Mat1b& level, const cv::Mat1b& is_blank) {
    std::vector<cv::Point> cells;
    const cv::Rect interior(4, 4, level.cols - 8, level.rows - 8);
    for (int y = 0; y < level.rows; ++y)
        for (int x = 0; x < level.cols; ++x)
            if (is_blank(y, x) && !interior.contains({x, y})) cells.emplace_back(x, y);
    if (cells.size() < (level.rows + level.cols) / 4.0) return std::nullopt;
    std::stable_sort(cells.begin(), cells.end(), [&](cv::Point a, cv::Point b) { return level(a) < level(b); });
    return cells[cells.size() * 4 / 5];
}

// Return the mask of panels and insets: flat regions that are not red, and green or blue ones near a flat cell.
cv::Mat detect_graphics(const cv::Mat& red, const cv::Mat& green_blue_max, const cv::Mat& gradient) {
    cv::Mat is_panel = apply_morphology((green_blue_max >= red) & (gradient == 0) & (red < 235), cv::MORPH_OPEN, 3);
    cv::Mat is_saturated = cv::Mat(green_blue_max - red) > 50;
    cv::Mat is_flat = apply_morphology(is_saturated & (gradient < 4), cv::MORPH_OPEN, 3);
    return is_panel | (is_saturated & apply_morphology(is_flat, cv::MORPH_DILATE, 31));
}

// Return the box around the large red contours or, if none is red, around the largest. It is empty if all are small.
cv::Rect find_tissue_cells(const cv::Mat& foreground, const cv::Mat& redness) {
    std::vector<std::vector<cv::Point>> contours;
    cv::findContours(foreground, contours, cv::RETR_EXTERNAL, cv::CHAIN_APPROX_SIMPLE);
    double max_area = 0;
    cv::Rect largest, tissue;
    for (const auto& contour : contours)
        if (cv::contourArea(contour) > max_area) {
            max_area = cv::contourArea(contour);
            largest = cv::boundingRect(contour);
        }
    if (max_area < 0.02 * foreground.total()) return {};
    for (const auto& contour : contours) {
        const cv::Rect box = cv::boundingRect(contour);
        if (cv::contourArea(contour) > 0.3 * max_area && cv::mean(redness(box))[0] > 6) tissue |= box;
    }
    return tissue.empty() ? largest : tissue;
}

// Return the index of the outermost foreground row of `lines` within `cell_size` of `start`, in `direction`.
int find_edge(const cv::Mat1b& lines, int start, int direction, int cell_size, int margin_level) {
    auto count_foreground = [&](int index) {
        int count = 0;
        for (int x = 0; x < lines.cols; x += cell_size) count += lines(index, x) > margin_level;
        return count;
    };
    int edge = start;
    for (int offset = 1; offset < cell_size; ++offset) {
        const int index = start + direction * offset;
        if (index < 0 || index >= lines.rows || 4 * count_foreground(index) < count_foreground(start)) break;
        edge = index;
    }
    return edge;
}

// Return the box of the scope's image in an RGB `frame` with a dark margin. It is empty if the frame is blank.
cv::Rect find_field_of_view(const cv::Mat3b& frame) {
    const int cell_size = std::max(1, cvRound(std::sqrt(double(frame.total())) / GRID_SIZE));
    cv::Mat3b cells((frame.rows - 1) / cell_size + 1, (frame.cols - 1) / cell_size + 1);
    for (int y = 0; y < cells.rows; ++y)
        for (int x = 0; x < cells.cols; ++x) cells(y, x) = frame(y * cell_size, x * cell_size);
    cv::Mat channels[3], redness;
    cv::split(cells, channels);
    const cv::Mat red = channels[0], green_blue_max = cv::max(channels[1], channels[2]);
    const cv::Mat level = cv::max(red, green_blue_max), gradient = apply_morphology(level, cv::MORPH_GRADIENT, 2);
    cv::subtract(red, channels[1], redness, cv::noArray(), CV_16S);
    const cv::Mat is_blank = (level < MAX_MARGIN_LEVEL) & (gradient < 3) & (cv::abs(redness) < 6);
    cv::Mat foreground = ~detect_graphics(red, green_blue_max, gradient);
    int margin_level = -1;
    if (const auto margin_cell = find_margin_cell(level, is_blank)) {
        foreground &= level > level.at<uchar>(*margin_cell) + MARGIN_NOISE;
        margin_level = red.at<uchar>(*margin_cell) + MARGIN_NOISE;
    }
    const cv::Rect box = find_tissue_cells(apply_morphology(foreground, cv::MORPH_OPEN, 7), redness);
    if (box.empty()) return {};
    const cv::Point first = box.tl() * cell_size, last = (box.br() - cv::Point(1, 1)) * cell_size;
    cv::Mat frame_red;
    cv::extractChannel(frame, frame_red, 0);
    const cv::Mat rows = frame_red.colRange(first.x, last.x + 1), columns = frame_red.rowRange(first.y, last.y + 1).t();
    return {cv::Point(find_edge(columns, first.x, -1, cell_size, margin_level),
                      find_edge(rows, first.y, -1, cell_size, margin_level)),
            cv::Point(find_edge(columns, last.x, 1, cell_size, margin_level) + 1,
                      find_edge(rows, last.y, 1, cell_size, margin_level) + 1)};
}

// Return whether the model was trained on frames that were cropped to the field of view.
bool expects_crop(const Ort::Session& session) {
    Ort::AllocatorWithDefaultOptions allocator;
    const auto preprocessing = session.GetModelMetadata().LookupCustomMetadataMapAllocated("preprocessing", allocator);
    if (!preprocessing) throw std::runtime_error("The model is not an endolens export");
    return std::string(preprocessing.get()).find(R"("crop": "none")") == std::string::npos;
}

// Return the mask of an RGB `frame` that is cropped to `box`, as 0 and 255, with `frame.rows` rows for each class.
cv::Mat predict_mask(Ort::Session& session, const cv::Mat& frame, cv::Rect box) {
    const auto mask_shape = session.GetOutputTypeInfo(0).GetTensorTypeAndShapeInfo().GetShape();
    const int class_count = mask_shape.size() == 3 ? int(mask_shape[0]) : 1;
    cv::Mat mask = cv::Mat::zeros(class_count * frame.rows, frame.cols, CV_8U);
    if (box.empty()) return mask;
    cv::Mat crop = frame(box).clone();  // contiguous
    const int64_t shape[] = {crop.rows, crop.cols, 3};
    const auto memory = Ort::MemoryInfo::CreateCpu(OrtArenaAllocator, OrtMemTypeDefault);
    const auto image = Ort::Value::CreateTensor<uint8_t>(memory, crop.data, 3 * crop.total(), shape, 3);
    const char *input_name = "image", *output_name = "mask";
    auto outputs = session.Run(Ort::RunOptions{}, &input_name, &image, 1, &output_name, 1);
    for (int index = 0; index < class_count; ++index) {
        const cv::Mat plane(crop.size(), CV_8U, outputs[0].GetTensorMutableData<bool>() + index * crop.total());
        mask(box + cv::Point(0, index * frame.rows)).setTo(255, plane);
    }
    return mask;
}

int main(int argc, char** argv) try {
    if (argc < 4 || argc % 2) throw std::runtime_error("Usage: reference MODEL.onnx FRAME MASK.png [FRAME MASK.png ...]");
#ifndef _WIN32
    setenv("ORT_DISABLE_TELEMETRY", "1", 1);
#endif
    Ort::Env environment;
    environment.DisableTelemetryEvents();
    Ort::Session session(environment, std::filesystem::path(argv[1]).c_str(), Ort::SessionOptions{});
    for (int index = 2; index < argc; index += 2) {
        cv::Mat frame = cv::imread(argv[index]);
        if (frame.empty()) throw std::runtime_error(std::string("Cannot read ") + argv[index]);
        cv::cvtColor(frame, frame, cv::COLOR_BGR2RGB);
        const cv::Rect box = expects_crop(session) ? find_field_of_view(frame) : cv::Rect({}, frame.size());
        if (!cv::imwrite(argv[index + 1], predict_mask(session, frame, box)))
            throw std::runtime_error(std::string("Cannot write ") + argv[index + 1]);
        std::cout << box.x << ' ' << box.y << ' ' << box.br().x << ' ' << box.br().y << '\n';
    }
} catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
}
